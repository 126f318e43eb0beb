"""Runs that differ only in their task and seed form a group, labelled by what sets it apart."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from plainrl.errors import UserError
from plainrl.hiding import texts_in
from plainrl.records.events import Array
from plainrl.records.identity import MACHINE, NOTHING, Traits, conflicts, digest, spelled
from plainrl.records.runs import Run

LONGEST_LABEL = 3  # with more settings than this, a label leaves out the usual values
APART = "code", "replaced"  # traits that a label words in a way of their own


@dataclass(eq=False)
class Group:
    first: Run
    imports: Traits = field(default_factory=dict)  # those of all its runs, on all its tasks
    tasks: dict[str, list[Run]] = field(default_factory=dict)
    label: str = ""

    @property
    def traits(self) -> Traits:
        return self.first.traits | self.imports

    def scores(self, task: str, key: str) -> Array:
        numbers = [run.number(key) for run in self.tasks.get(task, [])]
        return np.array([number for number in numbers if number is not None], dtype=float)

    def curves(self, task: str) -> list[Run]:
        return [run for run in self.tasks.get(task, []) if run.curve.size]


def form_groups(runs: list[Run]) -> tuple[list[Group], list[str]]:
    """The groups, and a line for each run that repeats a seed of its group."""
    groups, duplicates = [], []
    alike: dict[object, list[Group]] = defaultdict(list)
    for run in runs:
        versions = alike[run.name, run.finished, frozenset(run.traits.items())]
        group = next((x for x in versions if not conflicts(x.imports, run.imports)), None)
        if group is None:
            versions.append(group := Group(run))
            groups.append(group)
        group.imports |= run.imports
        group.tasks.setdefault(run.task, []).append(run)
    for seeds in (seeds for group in groups for seeds in group.tasks.values()):
        kept: dict[int, Run] = {}
        # Of a seed's runs, the best evaluated stays. Which scored higher must play no part.
        for run in sorted(seeds, key=lambda run: (run.seed, -(run.number("eval_episodes") or 0))):
            if (first := kept.setdefault(run.seed, run)) is not run:
                duplicates.append(f"{run.place}: a duplicate of {first.place}")
        seeds[:] = kept.values()
    return groups, duplicates


def remarks(run: Run) -> list[str]:
    """What a label says even if all groups are alike in it."""
    names = [name for name in MACHINE if "@" in run.traits.get(name, "")]  # a resume changed it
    if run.traits["replaced"] != NOTHING:
        names.append("replaced")
    return [f"{name}={run.traits[name]}" for name in names]


def number_hidden_texts(groups: list[Group]) -> dict[tuple[str, str], dict[str, int]]:
    """A number for each value of a trait that is shown alike. A hash would help to guess it."""
    texts: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for group in groups:
        for trait, value in group.first.traits.items():
            alike = texts[trait, group.first.shown[trait]]
            alike.setdefault(value, len(alike) + 1)
    return texts


def label_groups(groups: list[Group]) -> list[str]:
    """Label each group, and return the settings that are left out as usual."""
    # A trait's values: over all groups, and over those that share a name, a script or a task.
    values: dict[tuple[object, str], Counter[str]] = defaultdict(Counter)
    for group in groups:
        name, script = group.first.name, group.first.script
        for trait, value in group.traits.items():
            for scope in None, (name,), (name, script), *group.tasks:
                values[scope, trait][value] += 1
    usual = {
        trait: value
        for (scope, trait), counts in values.items()
        for value, holders in counts.most_common(scope is None)
        if holders > counts.total() / 2
    }

    unsaid: dict[str, None] = {}
    seen: Counter[str] = Counter()
    texts = number_hidden_texts(groups)
    for group in groups:
        run, words = group.first, [group.first.name]
        if len(values[(run.name,), "code"]) > 1:
            is_renamed = run.script not in ("unknown", f"{run.name}.py")
            by_script = is_renamed and len(values[(run.name, run.script), "code"]) == 1
            words.append(f"script={run.script}" if by_script else f"code={run.traits['code']}")
        scopes = (run.name,), *group.tasks
        differing = {
            trait: value
            for trait, value in group.traits.items()
            if trait not in APART and any(len(values[scope, trait]) > 1 for scope in scopes)
        }
        if len(modules := [t for t in differing if t.startswith("code(")]) > LONGEST_LABEL:
            differing["modules"] = digest([differing.pop(trait) for trait in sorted(modules)])[:8]
        for trait, value in differing.items():
            word = f"{trait}={run.shown.get(trait, value)}"
            if len(differing) > LONGEST_LABEL and usual.get(trait) == value:
                unsaid[word] = None
            else:
                words.append(word)
        words += [word for word in remarks(run) if word not in words]
        for trait in sorted(differing.keys() & run.traits.keys()):
            if len(alike := texts[trait, run.shown[trait]]) > 1:
                words.append(f"text({trait})={alike[run.traits[trait]]}")
        label = " ".join(words if run.finished else [*words, "unfinished"])
        seen[label] += 1  # two may still be alike, if one has a setting that the other lacks
        group.label = f"{label} #{seen[label]}" if seen[label] > 1 else label
    return list(unsaid)


def select(groups: list[Group], words: str, flag: str) -> list[Group]:
    """The group with this label, or else those that fit every word: at most one for each task."""

    def plain(word: str) -> str:
        name, _, value = word.partition("=")
        try:
            value = spelled(float(value))
        except ValueError:
            value = value.lower()
        return f"{name.replace('-', '_').removesuffix('.py')}={value}"

    def fits(group: Group) -> bool:
        traits = (f"{k}={v}" for k, v in (group.traits | {"script": group.first.script}).items())
        texts = texts_in([x for x in group.first.config.values() if isinstance(x, dict)])
        known = set(map(plain, " ".join([group.first.name, group.label, *texts]).split()))
        known |= set(map(plain, traits))
        return known >= set(map(plain, words.split()))

    chosen = [g for g in groups if g.label == words] or [g for g in groups if fits(g)]
    chosen = [group for group in chosen if group.first.finished] or chosen
    tasks = [task for group in chosen for task in group.tasks]
    if not chosen or len(tasks) > len(set(tasks)):
        labels = ", ".join(repr(group.label) for group in chosen or groups)
        raise UserError(f"{flag} {words!r} must pick out one of {labels}")
    return chosen


def rename(groups: list[Group], chosen: list[Group], label: str) -> None:
    """Groups with one label become one, so that settings tuned for each task can be aggregated."""
    first, *others = [group for group in groups if group in chosen or group.label == label]
    first.label = label
    for other in others:
        if shared := first.tasks.keys() & other.tasks.keys():
            raise UserError(f"--label gives two groups on {min(shared)} the name {label!r}")
        first.tasks |= other.tasks
        groups.remove(other)
