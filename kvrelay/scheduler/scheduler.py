"""The scheduler: continuous batching with chunked prefill, admission and preemption.

Each step spends one token budget: on running decodes, then on prompt chunks, then on draft tokens. A sequence goes from
`waiting` to `running` once its pages are reserved. When the pool is full it may be preempted (*retracted*): its pages
are freed, and its role queues it again. Two steps are in flight, so each *pins* its sequences, whose pages are not
freed until its result has been processed.
"""

from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.errors import LeakError
from kvrelay.protocol.events import TaskOutcome
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.protocol.stats import Counters, StepTimeModel, TransferHistogram
from kvrelay.scheduler.cache_tiers import CacheTiers
from kvrelay.scheduler.chunk_spreading import ChunkSpreader
from kvrelay.scheduler.deferred_sampling import DeferredSamplingQueue, LaunchEntry, needs_deferred_sampling
from kvrelay.scheduler.encoder_cache import EncoderCache, encoding_cost, image_cut_by, rope_shift
from kvrelay.scheduler.fair_share import FairShare
from kvrelay.scheduler.itl_target import ItlTarget, queue_setback
from kvrelay.scheduler.prefill_share import tenant_of
from kvrelay.scheduler.sequence import SchedulerLimits, Sequence, matchable_tokens, output_rows, precedence, queue_order
from kvrelay.scheduler.spec_decode import Speculator
from kvrelay.scheduler.step import InterStepOps, Span, StepPlan, StepResult, is_proposed_ahead
from kvrelay.scheduler.tier_copies import TierConfig

_BACKLOG_SEQUENCES = 64  # at the head of the queue, among which a flood is looked for at each step


class Scheduler:
    """Owns a node's queues and page pool. The step loop calls `plan`, and later `process_result` for each launch."""

    def __init__(
        self, pool: PagePool, limits: SchedulerLimits, tiers: TierConfig | None = None, counters: Counters | None = None
    ) -> None:
        self.pool = pool
        self.limits = limits
        self.counters, self.transfers, self.step_times = counters or Counters(), TransferHistogram(), StepTimeModel()
        self.tiers = CacheTiers(tiers, pool, self.step_times, self.counters) if tiers else None
        self.waiting: deque[Sequence] = deque()  # to be computed here; they hold nothing yet
        self.running: list[Sequence] = []  # by precedence
        self.retracted: list[Sequence] = []  # for the role to take back and start again
        self.deferred, self.encoder_cache = DeferredSamplingQueue(pool.slots), EncoderCache(limits.media_encoder)
        self.fair_share = FairShare(pool, self.reservation, limits.step_tokens)
        self.itl_target = ItlTarget(limits) if limits.target_itl else None
        self._spreader = ChunkSpreader(limits)
        # Set by a role that takes offers. It reserves for a sequence and has the peer fill in `offered_tokens`, or
        # clears that field. It returns False if the sequence must wait.
        self.fetch_prefix: Callable[[Sequence, float], bool] | None = None
        self._speculator = Speculator(pool)
        self._in_flight: deque[list[LaunchEntry]] = deque()
        # A sequence can be preempted only once no step uses it, so it is first left out of the next steps.
        self._to_preempt: set[Sequence] = set()  # since the last plan
        self._sitting_out: set[Sequence] = set()  # of the last plan

    @property
    def in_flight(self) -> list[Sequence]:
        return [entry[0] for launch in self._in_flight for entry in launch] + self.deferred.copying + self.loading

    @property
    def loading(self) -> list[Sequence]:
        """The running sequences that wait for pages from host memory."""
        return [load.sequence for load in self.tiers.loading.values()] if self.tiers else []

    def plan(self, now: float = 0.0) -> StepPlan:
        """Schedules the next step, which may be empty, while the step before it may still be in flight.

        Call `plan_inter_step_ops` first.
        """
        if not self._make_room():
            return []
        self._sitting_out, self._to_preempt = self._to_preempt, set()
        absent = {*self.deferred.awaiting_sample, *self.loading, *self.deferred.forking, *self._sitting_out}
        running = [s for s in self.running if s not in absent] if absent else self.running
        decoding = [s for s in running if not s.is_prefilling and s.num_scheduled < s.max_kv_length]
        prefilling = deque(s for s in running if s.is_prefilling)
        if self.limits.stages > 1:
            decoding = _micro_batch(decoding, self.running, self.limits.stages)
        if len(decoding) > self.limits.step_tokens:
            decoding = self.fair_share.by_offset(decoding)
        # Decodes go first, so that no prompt can crowd them out. Chunked prefill gets the rest of the budget.
        work = [(sequence, 1) for sequence in decoding[: self.limits.step_tokens]]
        if (budget := self._add_prompts(work, prefilling, now)) is None:
            return []
        # Only the decodes that were counted: one just admitted may need a single token too, but the engine has no rows.
        return self._build_plan(work, self._speculator.lengths(decoding, len(self.running), self.limits), budget)

    def plan_inter_step_ops(self) -> InterStepOps | None:
        """The deferred samples and page copies to launch before the next step, if there are any."""
        deferred = self.deferred
        if not ((deferred.awaiting_sample or deferred.copying) and (taken := deferred.take())):
            return None
        ops, entries = taken
        self._in_flight.append(entries)
        return ops

    def plan_proposal(self, plan: StepPlan) -> InterStepOps | None:
        """The launch that must come just before this plan's, which is the latest, if it `is_proposed_ahead`."""
        if not (self.limits.spec_config and is_proposed_ahead(plan)):
            return None
        drafting = [sequence for sequence, *_ in self._in_flight[-1] if sequence.drafts]
        for sequence in drafting:
            sequence.pins += 1
        self._in_flight.insert(-1, [(sequence, 0, 0, False) for sequence in drafting])
        return InterStepOps([], [], proposal=plan)

    def process_result(self, result: StepResult) -> list[Sequence]:
        """Applies the result of the oldest launch in flight, and returns the sequences that it advanced."""
        advanced, index = [], 0
        for sequence, end, tokens, is_sampled in self._in_flight.popleft():
            if (draft := sequence.draft) and result.draft_tokens:
                draft.read(result.draft_tokens)
            if tokens and not sequence.ended and index in result.errors:  # its new KV is not to be cached
                self._accept(sequence, result, index)
                advanced.append(sequence)
            elif tokens and not sequence.ended:
                end, sequence.moved_by = end + sequence.moved_by, 0
                self.counters.prompt_tokens_computed += max(0, min(end, sequence.prompt_length) - sequence.num_computed)
                self._mark_computed(sequence, end)
                if is_sampled and end == len(sequence.tokens):
                    self._accept(sequence, result, index)
                    if draft:
                        self._accept_drafts(sequence, result, range(index + 1, index + tokens))
                elif index in result.aux_outputs:
                    sequence.aux_outputs.extend(result.aux_outputs[index])
                advanced.append(sequence)
            elif draft and not sequence.ended:  # its role may now ask for the draft's masks
                advanced.append(sequence)
            index += tokens
            self.unpin(sequence)
        return advanced

    def note_step(self, plan: StepPlan, seconds: float) -> None:
        """Takes the measured time of a step that has been processed."""
        self.step_times.note_step(sum(len(span.tokens) for span in plan), len(plan), seconds)
        if self.itl_target:
            self.itl_target.note_step(plan, seconds)

    def enqueue(self, sequence: Sequence) -> None:
        self.fair_share.note_queued(sequence)
        sequence.queued_at_step = self._spreader.step
        if self.itl_target:
            sequence.setback = queue_setback(sequence, self.cached_tokens(sequence), self.limits.setback_tokens)
        insort(self.waiting, sequence, key=queue_order)

    def share_fairly(self, allocated: Iterable[Sequence] = (), waiting: Iterable[Sequence] = ()) -> bool:
        """Reorders the queue, given the role's own sequences. Returns whether the role must sort its queue too."""
        is_reordered = self.fair_share.reorder([*self.running, *allocated], [*self.waiting, *waiting])
        if is_reordered:
            self.waiting = deque(sorted(self.waiting, key=queue_order))
        return is_reordered

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of the sequence's tokens are cached, in the pool or in host memory."""
        if self.tiers:
            return self.tiers.cached_tokens(sequence)
        return self.pool.cached_tokens(sequence.chain(self.pool.page_size), matchable_tokens(sequence))

    def reservation(self, sequence: Sequence) -> int:
        """How many tokens a sequence reserves on admission, with room to grow."""
        return min(len(sequence.tokens) + self.limits.reserved_tokens, sequence.max_kv_length)

    def reserve(self, sequence: Sequence, now: float = 0.0, given: int = 0) -> bool:
        """Allocates a sequence's cached prefix, pages for the rest and room to grow: all, or nothing.

        The KV of the first `given` tokens will not be computed here, but written by a hand-off or a fork. Otherwise a
        load from host memory may start, which pins the sequence.
        """
        while sequence.allocation is None:
            # Matching a long prompt at every step would cost milliseconds.
            if sequence.denied_at != self.pool.version and not self._allocate(sequence, now, given):
                return False
            if sequence.allocation is None:
                sequence.denied_at = self.pool.version
                if not self._preempt_for(sequence):
                    return False
        sequence.preempt_above = None
        sequence.num_computed = sequence.num_scheduled = sequence.allocation.prefix.depth * self.pool.page_size
        sequence.reserved_at, sequence.reserved_length = now, len(sequence.tokens)
        if len(sequence.tokens) == sequence.prompt_length:  # after a retraction it would find its own work
            self.counters.cache_query_tokens += sequence.prompt_length
            self.counters.cache_hit_tokens += sequence.num_computed
        return True

    def adopt(self, sequence: Sequence, first_tokens: StepResult) -> None:
        """Runs a reserved sequence whose KV, and next token, were computed elsewhere."""
        sequence.num_scheduled = len(sequence.tokens)
        self._run(sequence)
        self._mark_computed(sequence, sequence.num_scheduled)
        self._accept(sequence, first_tokens, 0)

    def adopt_prefix(self, sequence: Sequence, end: int) -> None:
        """Runs a reserved sequence whose first `end` tokens have been fetched."""
        self.counters.fetched_tokens += end - sequence.cached_tokens
        sequence.num_scheduled = sequence.cached_tokens = end
        self._run(sequence)
        self._mark_computed(sequence, end)

    def end(self, sequence: Sequence) -> None:
        """Stops a sequence wherever it is. Its pages come back once nothing pins them."""
        sequence.ended = True
        if self.deferred.awaiting_sample or self.deferred.forking:
            self.deferred.forget(sequence)
        for queue in (self.running, self.waiting, self.retracted):
            if sequence in queue:
                queue.remove(sequence)
                break
        if not sequence.pins:
            self._release(sequence)

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence.ended and not sequence.pins:
            self._release(sequence)

    def finish_copy(self, outcome: TaskOutcome, now: float) -> None:
        """Completes a copy between cache tiers. Tokens that it has loaded count as computed."""
        assert self.tiers is not None
        if not (load := self.tiers.finish(outcome, now)):
            return
        sequence = load.sequence
        if outcome.pages:
            self.counters.host_hit_tokens += load.gained
            is_first = len(sequence.tokens) == sequence.prompt_length
            self.counters.cache_hit_tokens += (load.end - sequence.num_computed) * is_first
            sequence.num_scheduled = load.end
            self._mark_computed(sequence, load.end)
            sequence.note_cached(load.end)
        elif self.pool.state_pools and not sequence.ended:  # it has no state to go on from, so it starts again
            self.running.remove(sequence)
            self._release(sequence)
            self.enqueue(sequence)
        self.unpin(sequence)

    def flush(self, clears_storage: bool = True) -> None:
        self.pool.flush()
        self.encoder_cache.flush()
        self._speculator.flush()
        if self.tiers:
            self.tiers.flush(clears_storage)

    def _add_prompts(self, work: list[tuple[Sequence, int]], prefilling: deque[Sequence], now: float) -> int | None:
        """Adds prompt chunks to a step's decodes. Returns the budget that is left, or None if the step must wait."""
        share, budget = self.fair_share.prefill, self.limits.step_tokens - len(work)
        if any(map(tenant_of, prefilling or islice(self.waiting, 1))):
            unfinished = (each for each in self.running if each.num_computed < each.prompt_length)
            share.find_floods([*unfinished, *islice(self.waiting, _BACKLOG_SEQUENCES)])
        decodes, is_flood_step = len(work), False
        target = self.itl_target
        if target and not target.applies(self.running, self.waiting, now):
            target = None
        is_spread = self._spreader.applies(self.running, self.waiting)
        while budget and (sequence := self._next_prompt(prefilling, now)):
            if not is_flood_step and (limit := share.flood_limit(sequence)) is not None:
                if len(work) > decodes:  # it would delay another tenant's prompt
                    break
                if self._in_flight:  # the next step stays free for another tenant until the last moment
                    return None
                budget, is_flood_step = min(budget, limit), True
            whole = min(budget, len(sequence.tokens) - sequence.num_scheduled)
            wanted = self._spreader.chunk(work, sequence, whole) if is_spread else whole
            if not (chunk := target.chunk(work, sequence, wanted) if target and wanted else wanted):
                return 0
            self.counters.chunks_cut += chunk < wanted
            if chunk < whole:  # it is the step's last
                budget = chunk
            has_media = sequence.options and sequence.options.media
            if has_media and self.limits.keeps_images_whole and (image := image_cut_by(sequence, chunk)):
                if image.start > sequence.num_scheduled:
                    chunk = image.start - sequence.num_scheduled
                elif len(work) > decodes:
                    break
                else:  # the step's first prompt displaces decodes if it must, or they could keep it out for ever
                    chunk = image.end - sequence.num_scheduled
                    del work[max(0, self.limits.step_tokens - chunk) :]
            if tenant_of(sequence):
                share.count(sequence, chunk)
            work.append((sequence, chunk))
            budget = max(0, budget - chunk - (encoding_cost(sequence, chunk) if has_media else 0))
        return budget

    def _next_prompt(self, prefilling: deque[Sequence], now: float) -> Sequence | None:
        """Takes the next prompt for a step. One that has begun goes first, unless it is another tenant's turn."""
        if not prefilling:
            return self._admit(now)
        if not tenant_of(prefilling[0]):
            return prefilling.popleft()
        turn = self.fair_share.prefill.turn
        begun, head = min(prefilling, key=turn), next(iter(self.waiting), None)
        if head and tenant_of(head) != tenant_of(begun) and turn(head) < turn(begun) and (admitted := self._admit(now)):
            return admitted
        prefilling.remove(begun)
        return begun

    def _admit(self, now: float) -> Sequence | None:
        """Admits the next sequence that can be computed at once. One whose pages are on their way is passed over."""
        tiers = self.tiers
        while sequence := tiers.first_ready(self.waiting, now) if tiers else next(iter(self.waiting), None):
            is_preempting = sequence.preempt_above is not None and self._sitting_out
            # Retracted sequences are about to join the queue, and may come before this one.
            if (self.retracted and not is_preempting) or self._awaits_prefix(sequence):
                break
            offered = sequence.offered_tokens
            if offered and self.fetch_prefix and (cached := self.cached_tokens(sequence)) < offered:
                if not self.fetch_prefix(sequence, now):
                    break
                if sequence.allocation:
                    self.waiting.remove(sequence)
                    sequence.note_cached(cached)
                continue
            if not self.reserve(sequence, now):
                break
            self.waiting.remove(sequence)
            sequence.note_cached(sequence.num_computed)
            self._run(sequence)
            if sequence not in self.loading:
                return sequence
        return None

    def _allocate(self, sequence: Sequence, now: float, given: int) -> bool:
        """Tries the pool for `reserve`. Returns False if that would evict pages that are still being saved."""
        pool, tiers, length = self.pool, self.tiers, self.reservation(sequence)
        chain = sequence.chain(pool.page_size)
        matched = min(given + 1, len(sequence.tokens)) if given else matchable_tokens(sequence)
        cached = pool.cached_tokens(chain, matched) if tiers else 0
        if tiers and not tiers.may_evict(pool.pages_for(length - cached)):
            return False
        if loaded := tiers.tokens_to_load(sequence, cached) if tiers and not given else 0:
            matched, given = loaded + 1, loaded
        sequence.allocation = pool.reserve(
            chain, matched, length, given, shared=sequence.shared_pages, stop_ids=sequence.sampling.stop_ids
        )
        if tiers and loaded and sequence.allocation:
            tiers.load(sequence, loaded, loaded - cached, now)
            sequence.pins += 1
        return True

    def _awaits_prefix(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to compute much of this prompt, which will then be found in the cache."""
        size, matchable, awaited = self.pool.page_size, matchable_tokens(sequence), self.limits.awaited_tokens
        for other in self.running if matchable > awaited else ():
            pages = self.pool.pages_for(other.num_computed + awaited)
            if pages * size < min(other.prompt_length + 1, matchable) and other.priority >= sequence.priority:
                chain = sequence.chain(size)
                if (chain.keys(pages)[-1] == other.chain(size).keys(pages)[-1]).all():
                    return self.pool.cached_tokens(chain, matchable) < pages * size
        return False

    def _run(self, sequence: Sequence) -> None:
        insort(self.running, sequence, key=precedence)

    def _build_plan(self, work: list[tuple[Sequence, int]], drafts: dict[Sequence, int], budget: int) -> StepPlan:
        """`drafts` has the most draft tokens of some sequences, and `budget` those of the whole step."""
        plan, entries, speculates = StepPlan(), list[LaunchEntry](), self.limits.spec_config is not None
        for sequence, count in work:
            index, pending = len(plan), sequence.pending
            plan.append(self._next_span(sequence, count, index))
            if speculates:
                most = min(budget, drafts.get(sequence, 0))
                plan += self._speculator.draft_spans(sequence, plan[-1], pending, most, self.limits)
                budget -= len(plan) - index - 1
            is_sampled = sequence not in self.deferred.awaiting_sample
            entries.append((sequence, sequence.num_scheduled, len(plan) - index, is_sampled))
        if plan:
            self._in_flight.append(entries)
            self._spreader.step += 1
        return plan

    def _next_span(self, sequence: Sequence, count: int, index: int) -> Span:
        """Schedules a sequence's next `count` tokens as the span at `index` in the step, and pins the sequence."""
        allocation, options, start = sequence.allocation, sequence.options, sequence.num_scheduled
        assert allocation is not None
        end = start + count
        span = Span(sequence.tokens[start:end] or [~sequence.pending], start, allocation.pages, sequence.sampling)
        if allocation.windows:
            span.window_pages = allocation.schedule_windows(start, end)
        if allocation.recurrent:
            span.states = allocation.recurrent.schedule(start, end)
        sequence.num_scheduled, sequence.pending = end, index
        sequence.pins += 1
        if options:
            row_bytes = 4 * self.limits.hidden_size
            span.output_rows, span.adapter = output_rows(sequence, start, end), options.adapter
            span.embeds = options.embeds[start * row_bytes : end * row_bytes]
            if options.media:
                span.media = self.encoder_cache.slices(options, start, end)
                span.rope_shift = rope_shift(options.media, start) if self.limits.has_mrope else 0
        if (options or sequence.siblings) and needs_deferred_sampling(sequence, end):
            span.logits_row = allocation.slot
            self.deferred.awaiting_sample[sequence] = None
            if sequence.siblings:
                self.deferred.forking.add(sequence)
        return span

    def _make_room(self) -> bool:
        """Finds a page for each sequence's next token, preempting sequences when the pool is full."""
        for sequence in list(self.running):
            length = min(sequence.num_scheduled + 1, sequence.max_kv_length)
            while (allocation := sequence.allocation) and length > len(allocation.pages) * self.pool.page_size:
                if self.pool.grow(allocation, length):
                    break
                if self._in_flight or self.loading:
                    return False  # those pin every candidate, and may free pages by themselves
                self._retract(self.fair_share.first_to_retract(self.running))
        return True

    def _preempt_for(self, claimant: Sequence) -> bool:
        """Preempts one sequence of a request that has more than its share, if one can go at once."""
        victims = self.fair_share.victims(self.running, claimant)
        if victims and victims[0] in self._sitting_out and not victims[0].pins:
            self._retract(victims[0])
            return True
        self._to_preempt.update(victims)
        return False

    def _retract(self, sequence: Sequence) -> None:
        """Preempts a running sequence: frees its pages, and leaves it for the role to queue again."""
        self.running.remove(sequence)
        self._to_preempt.discard(sequence)
        self._sitting_out.discard(sequence)
        self._release(sequence)
        sequence.is_looked_up = False
        self.deferred.forget(sequence)
        sequence.aux_outputs, sequence.num_history_sent = AuxOutputs(), 0
        self.retracted.append(sequence)
        self.counters.retractions += 1

    def _accept(self, sequence: Sequence, result: StepResult, index: int) -> None:
        if index in result.errors:
            sequence.error = result.errors[index]
            self.end(sequence)
            return
        if sequence.siblings:
            self._fork(sequence, result, index)
        if index in result.aux_outputs:
            sequence.aux_outputs.extend(result.aux_outputs[index])
        sequence.accept(result.tokens[index])
        if sequence.finish:
            self.end(sequence)

    def _accept_drafts(self, sequence: Sequence, result: StepResult, samples: range) -> None:
        """Draft token acceptance: appends the token that was sampled after each accepted draft token."""
        accepted = 0
        while accepted < len(samples) and self._speculator.accepts(sequence, accepted):
            if samples[accepted] not in result.errors:  # or else that token's KV is not to be cached
                self._mark_computed(sequence, len(sequence.tokens))
            self._accept(sequence, result, samples[accepted])
            accepted += 1
        self._speculator.finish_draft(sequence, accepted)

    def _fork(self, lead: Sequence, result: StepResult, index: int) -> None:
        """Splits off the other choices. Each shares the prompt's whole pages through the cache, and copies the rest."""
        assert lead.allocation is not None
        self.pool.cache_prefix(lead.allocation, lead.num_computed)
        self.deferred.forking.discard(lead)
        lead.forks, lead.siblings = [lead.fork(sibling) for sibling in lead.siblings], []
        for number, fork in enumerate(lead.forks, 1):
            self._accept(fork, result, index + number if lead.sampling.max_new_tokens else index)
            if fork.ended:
                continue
            if not self.reserve(fork, lead.reserved_at, given=lead.num_computed):
                self.retracted.append(fork)
                continue
            self._run(fork)
            uncached = range(fork.num_computed // self.pool.page_size, self.pool.pages_for(lead.num_computed))
            self.deferred.copy_pages(uncached, lead, fork)
            fork.num_computed = fork.num_scheduled = lead.num_computed

    def _mark_computed(self, sequence: Sequence, end: int) -> None:
        assert sequence.allocation is not None
        # A decoded token's page is cached later, with all the others.
        self.pool.mark_computed(sequence.allocation, end, cache=end - sequence.num_computed > 1)
        sequence.num_computed = end

    def _release(self, sequence: Sequence) -> None:
        if sequence.allocation is not None:
            self.pool.cache_prefix(sequence.allocation, sequence.num_computed)
            self.pool.release(sequence.allocation, sequence.num_computed)
            if self.tiers:
                self.tiers.released(sequence, sequence.allocation)
            self._speculator.release(sequence)
            sequence.allocation = None
            sequence.num_computed = sequence.num_scheduled = 0


def _micro_batch(decoding: list[Sequence], running: list[Sequence], stages: int) -> list[Sequence]:
    """The decodes of one step in a pipeline: an equal share for each stage, so that all have work.

    The first stage cannot read a token from the last one's device, so a sequence waits until its token is known.
    """
    share = -(-sum(not each.is_prefilling for each in running) // stages)
    return [each for each in decoding if each.num_scheduled < len(each.tokens)][:share]


class OwnershipSnapshot(NamedTuple):
    """The sequences that a role owns, for the leak check."""

    live: list[Sequence]  # that somebody waits for
    unscheduled: list[Sequence]  # of those, the ones that the scheduler does not have
    pinned: list[Sequence]  # once for each hand-off that may touch their pages


def audit(scheduler: Scheduler, ownership: OwnershipSnapshot) -> None:
    """The leak check: every sequence is in one place, and every pin, slot and page has an owner.

    It holds between any two calls on the role and the scheduler, however busy they are.
    """
    rows = Counter([*ownership.unscheduled, *scheduler.waiting, *scheduler.running, *scheduler.retracted])
    if misplaced := dict(rows.items() ^ Counter(ownership.live).items()):
        raise LeakError(f"sequence rows have leaked: rooms {[s.room for s in misplaced]} are not in exactly one place")
    pins = Counter([*ownership.pinned, *scheduler.in_flight])
    sequences = rows.keys() | pins.keys()
    if mispinned := [sequence.room for sequence in sequences if sequence.pins != pins[sequence]]:
        raise LeakError(f"pins have leaked in rooms {mispinned}")
    if scheduler.tiers:
        scheduler.tiers.audit()
    scheduler.pool.audit({sequence.allocation for sequence in sequences if sequence.allocation})
