"""Time a script beside its peer on the same work, in turns.

    python benchmarks/speed.py ppo-atari
    python benchmarks/speed.py ppo-atari --device cuda --steps 102400
    python benchmarks/speed.py bdq --precision float32 --output bdq.json

Rates are environment steps a second of the training loop, without start-up or evaluation. Run
nothing else meanwhile.
"""

import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, Literal

import psutil
import tyro

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Case:
    """Commands are templates. Of several peers, the one that is fastest at first is kept."""

    steps: int
    ours: str
    peers: dict[str, str]
    alone: str | None
    threads: int | None = None


PEER = "{python} -m benchmarks.peers --steps {steps} --device {device}"
ALONE = "{python} -m benchmarks.alone"
RUN = "--total-timesteps {steps} --device {device} --eval-episodes 0 --log-dir {scratch}"
ONE_THREAD = "--num-threads 1 --precision {precision}"


def hopper(agent: str, peer: str, envs: int) -> Case:
    ours = f"{{python}} trpo_mpi.py {RUN} --agent {agent} --num-envs {envs}"
    peers = {peer: f"{PEER} --peer {agent}-hopper --num-envs {envs}"}
    return Case(20_480, f"{ours} --num-steps {2048 // envs}", peers, f"{ALONE} Hopper-v5", 1)


def beside_sbx(work: str) -> dict[str, str]:
    return {
        "SBX": f"{{sbx}} -m benchmarks.zoo sbx {work} {{steps}}",
        "Stable-Baselines3": f"{{python}} -m benchmarks.zoo stable_baselines3 {work} {{steps}}",
    }


CASES = {
    "ppo-vector": Case(
        40_960,
        f"{{python}} ppo_vector.py {RUN} --env-id Hopper-v5 --num-envs 8 --num-steps 256 "
        "--update-epochs 10 --num-minibatches 8 --learning-rate 6e-4",
        beside_sbx("ppo-hopper"),
        f"{ALONE} Hopper-v5",
        threads=1,
    ),
    "sac": Case(
        3_000,
        f"{{python}} sac_mujoco.py {RUN} {ONE_THREAD} --env-id HalfCheetah-v5 --preset paper "
        "--learning-starts 0",
        beside_sbx("sac-cheetah"),
        f"{ALONE} HalfCheetah-v5",
        threads=1,
    ),
    "ppo-atari": Case(
        5_120,
        f"{{python}} ppo_atari.py {RUN} --precision {{precision}}",
        {
            "Stable-Baselines3, DummyVecEnv": f"{PEER} --peer ppo-atari",
            "Stable-Baselines3, SubprocVecEnv": f"{PEER} --peer ppo-atari --subprocesses",
        },
        f"{ALONE} ALE/Breakout-v5",
    ),
    "ppo-quick": Case(  # not the same work: each side has the settings of its published scores
        10_240,
        f"{{python}} ppo_atari.py {RUN} {ONE_THREAD} --preset quick",
        {"Stable-Baselines3, DummyVecEnv": f"{PEER} --peer ppo-atari"},
        f"{ALONE} ALE/Breakout-v5",
        threads=1,
    ),
    "car-racing": Case(  # a slow simulator, in eight worker processes on each side
        4_096,
        f"{{python}} ppo_atari.py {RUN} --precision {{precision}} --async-envs --no-normalize-obs "
        '--env-id CarRacing-v3 --env-kwargs {{"continuous":false}}',
        {"Stable-Baselines3, SubprocVecEnv": f"{PEER} --peer car-racing"},
        None,
        threads=2,
    ),
    "swarm": Case(
        32_768,  # one epoch, with its round
        f"{{python}} -m benchmarks.swarm {RUN} {ONE_THREAD} --swarm-timesteps {{steps}}",
        {"ppo_atari.py, one thread": f"{{python}} ppo_atari.py {RUN} {ONE_THREAD}"},
        f"{ALONE} ALE/Breakout-v5",
        threads=1,
    ),
    "bdq": Case(
        10_000,
        f"{{python}} bdq_bipedal.py {RUN} --precision {{precision}} "
        "--train-frequency 20 --learning-starts 0 --n-step 1 "
        "--no-normalize-obs --no-normalize-rewards",
        {"Tianshou": "{tianshou} benchmarks/peer_tianshou.py {steps} {device}"},
        f"{ALONE} BipedalWalker-v3",
    ),
    "dqn": Case(
        20_000,
        f"{{python}} dqn_factory.py {RUN} --preset plain",
        {"Stable-Baselines3": f"{PEER} --peer dqn-factory"},
        f"{ALONE} environments:DirtFactory-v0",
        threads=1,
    ),
    "trpo": hopper("trpo", "sb3-contrib", 1),
    "trpo-8": hopper("trpo", "sb3-contrib", 8),
    "ppo-mpi": hopper("ppo", "Stable-Baselines3", 1),
    "ppo-mpi-8": hopper("ppo", "Stable-Baselines3", 8),
    "two-ranks": Case(
        40_960,
        f"{{mpiexec}} -n 2 {{python}} trpo_mpi.py {RUN}",
        {"one rank": f"{{python}} trpo_mpi.py {RUN}"},
        f"{ALONE} Hopper-v5",
        threads=1,
    ),
    "twin": Case(
        1_000,  # at least: the twin plays on for three seconds
        f"{ALONE} environments:LearningToRunFast-v0 {{steps}}",
        {"OpenSim": f"{ALONE} environments:LearningToRun-v0 {{steps}}"},
        None,
        threads=1,
    ),
}


def measure(command: list[str], threads: int | None) -> dict[str, float]:
    """The rate that a command reports, and the peak memory of its processes together."""
    limits = {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "MKL", "OPENBLAS") if threads}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = psutil.Popen(command, cwd=ROOT, env=os.environ | limits, stdout=out, stderr=err)
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.5)
            try:
                if children := process.children(recursive=True):
                    infos = [member.memory_full_info() for member in (process, *children)]
                    # PSS counts the pages that they share only once.
                    peak = max(peak, sum(getattr(info, "pss", info.rss) for info in infos))
            except psutil.Error:
                continue  # one of them has just ended
        out.seek(0), err.seek(0)
        if ended[1]:
            raise subprocess.SubprocessError(f"{shlex.join(command)} failed:\n{err.read()}")
        rate = json.loads(out.read().splitlines()[-1])["steps_per_second"]
    largest = ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"rate": rate, "mib": max(peak, largest) / 2**20}


def hardware(device: str) -> str:
    # In a process of its own: a child's peak memory starts from its parent's size.
    code = """if True:
        import sys, torch
        cpu = torch.cpu.get_capabilities()
        native = "with" if cpu.get("avx512_bf16") else "without"
        gpu = "" if sys.argv[1] == "cpu" else ", " + torch.cuda.get_device_name(sys.argv[1])
        print(f"{cpu['cpu_name']}, {cpu['num_logical_cores']} cores, {native} bfloat16{gpu}")
    """
    return subprocess.check_output([sys.executable, "-c", code, device], text=True).strip()


def compare(case: Case, repeats: int, fields: dict[str, Any]) -> dict[str, Any]:
    def run(template: str) -> dict[str, float]:
        return measure([word.format(**fields) for word in template.split()], case.threads)

    ours = [run(case.ours)]
    tried = {name: run(template) for name, template in case.peers.items()}
    peer = max(tried, key=lambda name: tried[name]["rate"])
    theirs = [tried[peer]]
    for _ in range(repeats - 1):
        ours.append(run(case.ours))
        theirs.append(run(case.peers[peer]))
    alone = run(case.alone)["rate"] if case.alone else None
    return {"ours": ours, "peer": peer, "theirs": theirs, "peers_tried": tried, "alone": alone}


def report(name: str, result: dict[str, Any]) -> str:
    lines = [f"{name}: {result['steps']:,} steps a run, precision {result['precision']}"]
    for label, runs in (("plainrl", result["ours"]), (result["peer"], result["theirs"])):
        rate, memory = median(run["rate"] for run in runs), max(run["mib"] for run in runs)
        lines.append(f"  {label:34}{rate:8,.0f} steps/s {memory:7,.0f} MiB at peak")
    ratios = [a["rate"] / b["rate"] for a, b in zip(result["ours"], result["theirs"], strict=True)]
    if result["alone"]:
        lines.append(f"  {'the environment alone':34}{result['alone']:8,.0f} steps/s")
    lines.append(f"  ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return "\n".join(lines)


def main(
    cases: tuple[str, ...] = tuple(CASES),
    /,
    repeats: int = 3,
    steps: int | None = None,
    device: str = "cpu",
    precision: Literal["auto", "float32", "bfloat16"] = "auto",
    tianshou_python: Path = ROOT / ".venv-tianshou/bin/python",
    sbx_python: Path = ROOT / ".venv-sbx/bin/python",
    output: Path | None = None,
) -> None:
    """Time scripts beside their peers.

    Args:
        cases: what to time
        repeats: turns that each side takes
        steps: length of a run, in place of the case's own
        device: cpu or cuda, for both sides
        precision: passed to the scripts that have this flag
        tianshou_python: a Python that has Tianshou, as made by `make bench`
        sbx_python: and one that has SBX
        output: a JSON file in which to add or replace these cases' measurements
    """
    if set(cases) - set(CASES) or repeats < 1:
        sys.exit(f"error: give --repeats above 0, and cases from: {', '.join(CASES)}")
    if "bdq" in cases and not tianshou_python.exists():
        sys.exit(f"error: no {tianshou_python}; run `make bench`, or give --tianshou-python")
    if {"ppo-vector", "sac"} & set(cases) and not sbx_python.exists():
        sys.exit(f"error: no {sbx_python}; run `make bench`, or give --sbx-python")
    setting = {
        "hardware": hardware(device),
        "precision": precision,
        "versions": {"python": platform.python_version(), "torch": version("torch")},
    }
    print(setting["hardware"])
    saved = json.loads(output.read_text()) if output and output.exists() else {}
    for name in cases:
        with tempfile.TemporaryDirectory() as scratch:
            work = {"steps": steps or CASES[name].steps, "device": device}
            tools = {"python": sys.executable, "mpiexec": Path(sys.executable).with_name("mpiexec")}
            tools |= {"tianshou": tianshou_python, "sbx": sbx_python}
            others = {"scratch": scratch, "precision": precision}
            saved[name] = setting | work | compare(CASES[name], repeats, work | tools | others)
        print(report(name, saved[name]), flush=True)
        if output:
            output.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
