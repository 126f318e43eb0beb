"""Runs that differ only in their task and seed form a group, labelled by what sets it apart."""

import json
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from plainrl.errors import UserError
from plainrl.runs import Run, essential
from plainrl.stats import Array

NOT_TRAITS = "env_id", "seed", "exp_name", "eval_episodes"
LONGEST_LABEL = 3  # with more settings than this, a label leaves out the usual values


@dataclass
class Group:
    name: str
    traits: dict[str, str]
    finished: bool
    script: str = field(compare=False)
    label: str = field(default="", compare=False)
    tasks: dict[str, list[Run]] = field(default_factory=dict, compare=False)

    def scores(self, task: str, key: str) -> Array:
        numbers = [run.number(key) for run in self.tasks.get(task, [])]
        return np.array([number for number in numbers if number is not None], dtype=float)


def spelled(value: object) -> str:
    """One spelling for a value, whether a file holds it as 1 or as 1.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, list | dict):
        return json.dumps(value, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
    return str(value)


def traits_of(run: Run) -> dict[str, str]:
    settings = {k: v for k, v in essential(run.config).items() if k not in NOT_TRAITS}
    ranks = {} if run.ranks is None else {"ranks": run.ranks}
    # A file's hash goes under its path, so that it is compared only with other versions of itself.
    files = {f"content({run.config.get(k, k)})": str(sha)[:8] for k, sha in run.files.items()}
    return {k: spelled(v) for k, v in ({"code": run.code} | ranks | settings | files).items()}


def form_groups(runs: list[Run]) -> tuple[list[Group], list[str]]:
    """The groups, and a line for each run that repeats a seed of its group."""
    groups: list[Group] = []
    duplicates = []
    for run in runs:
        if (group := Group(run.name, traits_of(run), run.finished, run.script)) not in groups:
            groups.append(group)
        groups[groups.index(group)].tasks.setdefault(run.task, []).append(run)
    for seeds in (seeds for group in groups for seeds in group.tasks.values()):
        kept: dict[int, Run] = {}
        # Of a seed's runs, the best evaluated stays. Which scored higher must play no part.
        for run in sorted(seeds, key=lambda run: (run.seed, -(run.number("eval_episodes") or 0))):
            if (first := kept.setdefault(run.seed, run)) is not run:
                duplicates.append(f"{run.place}: a duplicate of {first.place}")
        seeds[:] = kept.values()
    return groups, duplicates


def label_groups(groups: list[Group]) -> list[str]:
    """Label each group, and return the settings that are left out as usual."""
    usual: dict[str, str] = {}
    for trait in dict.fromkeys(trait for group in groups for trait in group.traits):
        values = Counter(group.traits[trait] for group in groups if trait in group.traits)
        ((value, holders),) = values.most_common(1)
        if holders > values.total() / 2:
            usual[trait] = value

    unsaid: dict[str, None] = {}
    for group in groups:
        namesakes = [other for other in groups if other.name == group.name]
        rivals = namesakes + [other for other in groups if other.tasks.keys() & group.tasks.keys()]
        words = [group.name]
        if any(other.traits["code"] != group.traits["code"] for other in namesakes):
            codes = {other.traits["code"] for other in namesakes if other.script == group.script}
            by_script = len(codes) == 1 and group.script not in ("unknown", f"{group.name}.py")
            words.append(f"script={group.script}" if by_script else f"code={group.traits['code']}")
        differing = {
            trait: value
            for trait, value in group.traits.items()
            if trait != "code" and any(other.traits.get(trait, value) != value for other in rivals)
        }
        for trait, value in differing.items():
            if len(differing) > LONGEST_LABEL and usual.get(trait) == value:
                unsaid[f"{trait}={value}"] = None
            else:
                words.append(f"{trait}={value}")
        group.label = " ".join(words if group.finished else [*words, "unfinished"])

    seen: Counter[str] = Counter()
    for group in groups:  # two may still be alike, if one has a setting that the other lacks
        seen[group.label] += 1
        group.label += f" #{seen[group.label]}" if seen[group.label] > 1 else ""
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
        traits = (f"{k}={v}" for k, v in (group.traits | {"script": group.script}).items())
        known = {plain(word) for word in (*group.name.split(), *group.label.split(), *traits)}
        return known >= set(map(plain, words.split()))

    chosen = [g for g in groups if g.label == words] or [g for g in groups if fits(g)]
    chosen = [group for group in chosen if group.finished] or chosen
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
