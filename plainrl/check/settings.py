"""The settings that the checks replace, wherever a script has them. All others stay the user's."""

import dataclasses
from typing import Any

# These describe the user's own task, or would change which policy is best in the check's.
TASK: dict[str, Any] = dict(
    env_kwargs={},
    env_wrappers=(),
    practice_kwargs={},
    sticky_actions=0.0,
    skip_frames=1,
    mirror_frames=None,
    senses=False,
    rescale_actions=True,
    fail_reward=0.0,
    bonus_weight=0.0,
    min_reward=None,
    stop_return=None,
    stop_when_solved=False,
    eval_e=0.0,
    eval_policy="last",  # the best policy here is not the one that scores most
    gamma=0.9,
    final_gamma=None,
)

# With these, a few thousand steps are enough to learn.
SIZES: dict[str, Any] = dict(
    num_envs=16,
    num_steps=16,
    num_minibatches=2,
    minibatch_size=128,
    learning_rate=1e-3,
    buffer_size=30_000,
    batch_size=128,
    learning_starts=256,
    train_frequency=16,
    train_frequency_unit="steps",
    gradient_steps=1,
    target_network_frequency=64,
    tau=0.25,  # suits that period, and also a target that moves at each update
    target_batch_size=256,
    swarm_timesteps=None,
    log_frequency=128,
    eval_frequency=10**9,
    eval_max_steps=None,
)

# One process and one thread, which leave nothing behind and talk to nobody.
PLACE: dict[str, Any] = dict(
    device="cpu",
    num_threads=1,
    async_envs=False,
    cuda_graphs=False,
    config=None,
    resume=None,
    auto_resume=False,
    init_from=None,
    evaluate=None,
    max_minutes=None,
    checkpoint_minutes=10.0,
    keep_checkpoints=False,
    capture_video=False,
    render=False,
    track=False,
    initial_peers=(),
    host_maddrs=("/ip4/127.0.0.1/tcp/0",),
    announce_maddrs=(),
    client_mode=False,
)


def known_to(args: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of `settings` that the script has."""
    names = {setting.name for setting in dataclasses.fields(args)}
    return {name: value for name, value in settings.items() if name in names}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
