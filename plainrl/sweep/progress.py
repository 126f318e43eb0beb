"""One progress bar for many runs."""

import sys
from contextlib import suppress

from tqdm import tqdm

from plainrl.records.events import Follower
from plainrl.records.runs import DAMAGE
from plainrl.sweep.jobs import Job

LAYOUT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


class Progress:
    def __init__(self, runs: int, shown: bool = True) -> None:
        self.runs, self.ended = runs, 0
        self.followers: dict[str, Follower] = {}
        pause = 0.5 if sys.stderr and sys.stderr.isatty() else 60
        self.bar = tqdm(
            total=1,
            desc=f"0 of {runs} runs ended",
            bar_format=LAYOUT,
            mininterval=pause,
            miniters=0,
            smoothing=0,
            disable=not (shown and runs and sys.stderr),
        )

    def share_done(self, job: Job) -> float:
        follower = self.followers.setdefault(str(job.directory), Follower(job.directory))
        with suppress(*DAMAGE):
            return min(1.0, follower.step() / float(job.plan.settings["total_timesteps"]))
        return 0.0

    def show(self, under_way: list[Job]) -> None:
        done = (self.ended + sum(map(self.share_done, under_way))) / max(1, self.runs)
        text = f"{self.ended} of {self.runs} runs ended, {len(under_way)} under way"
        self.bar.set_description_str(text, refresh=False)
        with suppress(OSError):  # a closed terminal or pipe is no reason to stop
            self.bar.update(min(1, done) - self.bar.n)

    def say(self, line: object) -> None:
        if not self.bar.disable:
            with suppress(OSError):
                self.bar.write(str(line), file=sys.stderr)

    def end(self, job: Job) -> None:
        self.ended += 1
        self.say(job)

    def close(self) -> None:
        self.show([])
        with suppress(OSError):
            self.bar.close()
