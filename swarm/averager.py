"""hivemind's averager, made to start a round promptly and to fail it whole."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import hivemind
import torch
from torch import Tensor

from swarm.compression import codec_for
from swarm.helper import Helper
from swarm.messages import Plan
from swarm.settings import Settings
from swarm.table import Table


class Averager(Helper, hivemind.DecentralizedAverager):
    """Averages tensors of `shapes`: the weights or their gradients, and then the statistics.

    It also hands `shared` to peers that ask for it: a header, and tensors of these `kinds`.
    """

    shared: tuple[list[Any], list[Tensor]]

    def __init__(
        self, settings: Settings, table: Table, shapes: list[list[int]], kinds: Sequence[str]
    ) -> None:
        self.folder = table.folder
        self.kinds, self.settings = kinds, settings
        hivemind.DecentralizedAverager.__init__(
            self,
            [torch.zeros(shape) for shape in shapes],
            table,
            start=False,
            prefix=f"{settings.run_id}-averager",
            min_matchmaking_time=settings.matchmaking_time,
            request_timeout=0.75 * settings.matchmaking_time,
            next_chunk_timeout=settings.matchmaking_time,
            allreduce_timeout=settings.averaging_timeout,
            state_compression=codec_for(kinds, settings.averaging_compression),
            allow_state_sharing=False,
        )

    def exchange(
        self, tensors: list[Tensor], plan: Plan, weight: float
    ) -> tuple[list[Tensor], list[Plan]]:
        """The group's means, and its members' plans."""
        with self.get_tensors() as means:
            for mean, tensor in zip(means, tensors, strict=True):
                mean.copy_(tensor)
        timeout = self.settings.averaging_timeout
        options = dict(weight=weight, timeout=timeout, allow_retries=False, wait=False)
        try:
            plans = self.step(list(plan), **options).result(3 * timeout)
        except Exception as error:
            raise ConnectionError(str(error) or "timed out") from error
        return list(means), [Plan(*plan) for plan in plans.values()]

    # The rest overrides hivemind's methods.

    def get_current_state(self) -> tuple[list[Any], list[Tensor]]:
        return self.shared

    async def add_p2p_handlers(self, p2p: Any, namespace: str) -> None:
        async def linger(name: str, *request: Any) -> AsyncIterator[Any]:
            async for reply in getattr(self, name)(*request):
                yield reply
            await asyncio.sleep(0.1)  # a stream that closes at once can lose its last reply

        handlers = {name: partial(linger, name) for name in dir(self) if name.startswith("rpc_")}
        await super().add_p2p_handlers(p2p, SimpleNamespace(**handlers), namespace=namespace)

    async def _step(self, *, step: Any, future_for_init: Any) -> None:
        _bandwidth, _mode, packed_plan = self.serializer.loads(step.data_for_gather)
        plan = Plan(*self.serializer.loads(packed_plan))
        # Knowing its size, a group starts when it is whole and does not sit out the wait.
        self._matchmaking.target_group_size = plan.peers
        group = 2 * plan.epoch + (plan.kind == "weights")  # only those who average the same meet
        self._matchmaking.group_key_manager.group_bits = f"{group:b}"
        kinds = [plan.kind] * self.kinds.count("weights")
        kinds += ["statistics"] * self.kinds.count("statistics")
        self.allreduce_kwargs["compression"] = codec_for(kinds, self.settings.averaging_compression)
        await super()._step(step=step, future_for_init=future_for_init)

    async def _run_allreduce_inplace_(self, tensors: Any, group: Any, **options: Any) -> None:
        await super()._run_allreduce_inplace_(tensors, group, **options)
        runner = self._running_groups[group.group_id].result()
        if runner.banned_senders or runner.tensor_part_container.failed_size:
            raise ConnectionError("a peer dropped out")  # hivemind would keep half an average
