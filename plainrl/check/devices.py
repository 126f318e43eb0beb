"""The check that a script would run on a GPU."""

import re

from plainrl.check.exam import Exam
from plainrl.check.gpu import DeviceError, pretend_gpu
from plainrl.check.verdicts import Crashed, Failed, Skipped

STEPS = 512  # before the resume, and half as many after it


def keeps_to_device(exam: Exam) -> None:
    """Train, resume and evaluate on the pretend GPU."""
    subject = exam.subject
    cuda_graphs = getattr(subject.args, "cuda_graphs", False)
    try:
        with pretend_gpu():
            trial = subject.train(STEPS, device="cuda", cuda_graphs=cuda_graphs, eval_episodes=4)
            subject.resume(trial.directory, "cuda", total_timesteps=STEPS * 3 // 2)
            subject.evaluate(trial.directory, "cuda")
    except Crashed as crash:
        if isinstance(crash.first_error, DeviceError):
            raise Failed(
                f"{crash.first_error}, at {crash.cause}",
                "with --device cuda, all tensors that meet are on the GPU and still valid",
                "a tensor made with no `device=`, one that is no `nn.Buffer`, a missing `.cpu()`, "
                "or an output that is kept under --cuda-graphs with no `.clone()`",
            ) from crash
        if isinstance(crash.first_error, subject.script.UserError):
            raise Skipped(str(crash.error)) from crash
        if re.search("cuda|nvidia|accelerator", str(crash.first_error), re.IGNORECASE):
            raise Skipped(f"only a real GPU can run {crash.cause}") from crash
        raise
