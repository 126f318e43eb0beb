"""The metadata of an ONNX file that format 3 exported. Earlier ones could not make their task."""

import base64
import json
from collections.abc import Mapping

from plainrl.formats.fitting import FRAMES, VIEWS
from plainrl.formats.states import upgrade_state


def upgrade_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """For the environment that the file expects. Raises `KeyError` if it does not say enough.

    The file itself compresses wide numbers and standardises grids, so no wrapper does.
    """
    names = "env_format", "env_wrappers", "env_frames", "env_state"
    view, wrappers, frames, layers = (json.loads(metadata[name]) for name in names)
    state = {}
    if layers:
        state = upgrade_state(layers, {"env_wrappers": wrappers})
        for name, packed in state["layers"].items():
            state["layers"][name] = base64.b64encode(packed["bytes"]).decode()

    if frames is None or wrappers or not is_atari(metadata["env_id"]):
        if view == 3:
            wrappers += [f"{VIEWS}:masks_of_format_3"]
        else:
            wrappers += [f"{VIEWS}:squash_of_format_2", f"{VIEWS}:Unmasked"]
        if frames is not None:
            wrappers += [f"{FRAMES}:frames_of_format_{view}"]
    if frames is not None:
        frames = {"sticky_actions": frames.get("sticky_actions", 0.0)}

    changed = dict(format_version=4, env_wrappers=wrappers, env_frames=frames, env_state=state)
    kept = {name: text for name, text in metadata.items() if name != "env_format"}
    return kept | {name: json.dumps(value) for name, value in changed.items()}


def is_atari(env_id: str) -> bool:
    from common.atari import find_rom  # slow to import

    return find_rom(env_id) is not None
