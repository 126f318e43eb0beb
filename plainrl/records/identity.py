"""What makes two runs the same: their settings, files, code and spaces, all through their history.

The scripts record these in run.json, for each invocation.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from environments.dirt_factory import Settings as Factory

Settings = dict[str, Any]
Invocation = dict[str, Any]
Traits = dict[str, str]

# Settings that say where and how a run is carried out, and change neither its policy nor its score.
INCIDENTAL = {"device", "num_threads", "log_dir", "run_dir", "resume", "auto_resume", "evaluate"}
INCIDENTAL |= {"config", "preset", "max_minutes", "checkpoint_minutes", "keep_checkpoints"}
INCIDENTAL |= {"capture_video", "render", "track", "wandb_project_name", "wandb_entity"}
INCIDENTAL |= {"initial_peers", "host_maddrs", "announce_maddrs", "client_mode", "async_envs"}
NOT_TRAITS = INCIDENTAL | {"seed", "exp_name", "eval_episodes", "format_version"}
MACHINE = "ranks", "precision"  # how it was carried out, where that changes what is learned
NOTHING = "none"  # has been replaced from a notebook's cell
# Settings that change what a score means, with their values in a script that lacks them.
WORLD: Settings = vars(Factory()) | dict(env_kwargs={}, env_wrappers=[], eval_max_steps=None)
WORLD |= dict(sticky_actions=0, difficulty=2, max_obstacles=3)


def essential(config: Settings) -> Settings:
    return {name: value for name, value in config.items() if name not in INCIDENTAL}


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]


def spelled(value: object) -> str:
    """One spelling for a value, whether a file holds it as 1 or as 1.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, list | dict):
        return json.dumps(value, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
    return str(value)


def short(hashes: str) -> str:
    return "-".join(sha[:8] for sha in hashes.split())


def conflicts(ours: Traits, theirs: Traits) -> list[str]:
    """What only one side has is no conflict: each task and script imports modules of its own."""
    return [name for name, value in ours.items() if theirs.get(name, value) != value]


def history(calls: list[Invocation], read: Callable[[Invocation], Settings]) -> Traits:
    """What `read` finds in the invocations. A value that changed at step 500 is "old+new@500"."""
    traits: Traits = {}
    last: Traits = {}
    for call in calls:
        at = f"@{call['first_step']}" if "first_step" in call else ""
        for name, found in read(call).items():
            if (value := spelled(found)) != last.get(name):
                traits[name] = f"{traits[name]}+{value}{at}" if name in last else value
                last[name] = value
    return traits


def traits_of(calls: list[Invocation]) -> Traits:
    """What a group's runs share on all its tasks. The last invocation must have settings."""

    def read(call: Invocation) -> Settings:
        settings, files = call.get("settings", {}), dict(call.get("files", {}))
        if call is not calls[0]:
            files.pop("init_from", None)  # only the first one loads it
        found = {"code": call.get("script_sha256", "unknown")[:8]}
        found |= {name: value for name, value in settings.items() if name not in NOT_TRAITS}
        found |= {name: call[name] for name in MACHINE if name in call}  # and not "auto"
        replaced = sorted(call.get("replaced", {}).items())
        found["replaced"] = ",".join(f"{name}:{short(sha)}" for name, sha in replaced) or NOTHING
        for name, hashes in files.items():
            # A hash goes under its path, so that it is compared only with other versions of itself.
            path = calls[-1]["settings"].get(name)
            found[f"content({path if isinstance(path, str) else name})"] = short(hashes)
        return found

    traits = history(calls, read)
    if traits["env_id"] == calls[-1]["settings"]["env_id"]:  # it never changed
        del traits["env_id"]
    return traits


def imports_of(calls: list[Invocation], task: str) -> Traits:
    """What may differ from task to task within a group: the modules, and the spaces."""

    def read(call: Invocation) -> Settings:
        found = {f"code({name})": short(sha) for name, sha in call.get("code", {}).items()}
        return found | ({f"spaces({task})": digest(call["spaces"])[:8]} if "spaces" in call else {})

    return history(calls, read)


def world_of(last: Invocation, task: str) -> Traits:
    """All that may have changed the environment in which a run was scored."""
    settings = {name: last["settings"].get(name, usual) for name, usual in WORLD.items()}
    files = {f"content({name})": x for name, x in last.get("files", {}).items() if name in WORLD}
    return {name: spelled(x) for name, x in settings.items()} | files | imports_of([last], task)
