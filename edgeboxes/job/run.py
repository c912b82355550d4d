"""`edgeboxes.run`: plan, execute and commit."""

import time
from contextlib import closing
from typing import Any, Literal, overload

from edgeboxes.errors import EdgeBoxesError, TooManyFailedError, UsageError
from edgeboxes.fs import LocationLike, StorageOptions, parse_location
from edgeboxes.job.commit import CommitResult, commit_run
from edgeboxes.job.dry_run import DryRun, estimate_run
from edgeboxes.job.execution.executor import Executor
from edgeboxes.job.execution.ray_proxy import create_ray_executor, get_submitted_runtime_env
from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.planning.data_loss import check_data_loss, estimate_data_loss
from edgeboxes.job.planning.output_state import read_output_state
from edgeboxes.job.planning.planner import Plan, plan_job
from edgeboxes.job.planning.tasks import iter_tasks, split_work
from edgeboxes.job.progress import Heartbeat, ProgressCallback, open_progress_display
from edgeboxes.job.spec import Job, TaskResult
from edgeboxes.job.summary import Summary, make_summary
from edgeboxes.options import RunOptions, SourceOptions, check_known_keywords
from edgeboxes.parameters import Parameters, resolve_parameters
from edgeboxes.sources.detect import open_source
from edgeboxes.store.manifest import Totals
from edgeboxes.store.output import Output
from edgeboxes.store.progress import Progress
from edgeboxes.utils.database import open_temporary_database

_KEYWORDS = [
    *("preset", "progress", *Parameters.get_keywords(), *RunOptions.get_keywords()),
    *SourceOptions.get_keywords(),
    *(*StorageOptions.get_keywords("source_"), *StorageOptions.get_keywords("output_")),
]


@overload
def run(  # type: ignore[overload-overlap]
    source: LocationLike, output: LocationLike, *, dry_run: Literal[True], **options: Any
) -> DryRun: ...
@overload
def run(source: LocationLike, output: LocationLike, **options: Any) -> Summary: ...
def run(
    source: LocationLike,
    output: LocationLike,
    *,
    progress: bool = True,
    executor: Executor | None = None,
    **options: Any,
) -> Summary | DryRun:
    """Compute proposals for a dataset, or resume or update an output.

    The options are those of `edgeboxes run`, such as `preset="fast"` or `max_boxes=300`. If this
    process has called `ray.init`, the run uses that Ray and leaves it running.

    Raises `UsageError` for an invalid argument, `TooManyFailedError` for a finished run in which
    more than `max_failed` of the images failed, and `EdgeBoxesError` for a run to call again.
    """
    try:
        job = create_job(source, output, options)
        if job.dry_run:
            return estimate_run(job)
        executor = executor or create_ray_executor(job.address, job.workers)
        with open_progress_display(progress) as on_progress, closing(executor):
            return run_job(job, executor, on_progress)
    except OSError as error:
        raise EdgeBoxesError(str(error)) from error


def create_job(source: LocationLike, output: LocationLike, options: dict[str, Any]) -> Job:
    """Validate the options, which needs no I/O, and then open the source."""
    check_known_keywords(options, _KEYWORDS)
    run_options = RunOptions(**RunOptions.select_keywords(options))
    parameters = resolve_parameters(
        options.get("preset") or "default", **Parameters.select_keywords(options)
    )
    root = parse_location(output, StorageOptions.from_keywords("output", options))
    # A submitted job starts in a copy of its working directory, which Ray deletes later.
    is_submitted = "working_dir" in get_submitted_runtime_env()
    if is_submitted and root.get_relative_name(parse_location(".")) is not None:
        raise UsageError(
            f"{root} is in the job's temporary copy of its working directory: "
            "use an s3:// address, or the absolute path of a directory that every node mounts"
        )
    storage_options = StorageOptions.from_keywords("source", options)
    opened = open_source(source, storage_options, root, **SourceOptions.select_keywords(options))
    return Job(opened, Output(root), parameters, **vars(run_options))


def run_job(
    job: Job, executor: Executor, on_progress: ProgressCallback = lambda progress: None
) -> Summary:
    """Bring the output up to date with the source, calling `on_progress` several times a second."""
    progress, start_time = Progress(job.settings), time.monotonic()
    scheduler = Scheduler(executor, job, progress.incidents)
    state = read_output_state(job)
    has_same_settings = not state.settings.diff_settings(job.settings)

    def on_listed(image_count: int) -> None:
        # A run that may still be rejected for its settings writes nothing until it is accepted.
        if has_same_settings:
            heartbeat.start()
        progress.listed = image_count
        on_progress(progress)

    with Heartbeat(job.output, progress) as heartbeat, open_temporary_database() as database:
        plan = plan_job(database, job, state, scheduler, on_listed)
        check_data_loss(job, estimate_data_loss(job, plan))
        heartbeat.start()
        has_conditional_writes = job.output.root.has_conditional_writes()

        progress.planned = plan.changes.new_image_count + plan.changes.check_count
        progress.totals = Totals.from_shards(plan.changes.kept, plan.listing.skipped)
        results = (
            _execute_tasks(job, plan, scheduler, progress, on_progress) if plan.has_work else []
        )

        progress.state = "committing"
        on_progress(progress)
        commit = commit_run(job, plan, scheduler, results, has_conditional_writes)
        _record_commit(commit, progress)
    seconds = time.monotonic() - start_time
    summary = make_summary(job.output, commit.manifest, progress, plan.listing.duplicates, seconds)
    _check_failure_rates(job, commit, summary)
    return summary


def _execute_tasks(
    job: Job, plan: Plan, scheduler: Scheduler, progress: Progress, on_progress: ProgressCallback
) -> list[TaskResult]:
    progress.state = "running"
    on_progress(progress)
    ranges = split_work(job, plan, scheduler.get_core_count(), is_cluster=not scheduler.is_local)
    results, start_time = [], time.monotonic()
    for result in scheduler.run_tasks(iter_tasks(plan, ranges), len(ranges)):
        if result:
            results.append(result)
            progress.totals.add(result.shard)
            progress.computed += result.computed
            progress.checked += result.checked
            progress.restored += result.restored
        progress.seconds = time.monotonic() - start_time
        on_progress(progress)
    return results


def _record_commit(commit: CommitResult, progress: Progress) -> None:
    progress.totals = commit.manifest.totals
    progress.dropped, progress.pruned = commit.dropped_count, commit.pruned_count
    progress.merged_shards = commit.merged_shard_count
    progress.new_or_changed = commit.new_failures.row_count
    progress.new_or_changed_failed = commit.new_failures.failed_count
    progress.failed_fraction = max(commit.overall_failures.fraction, commit.new_failures.fraction)


def _check_failure_rates(job: Job, commit: CommitResult, summary: Summary) -> None:
    for rate, noun in (
        (commit.overall_failures, "images"),
        (commit.new_failures, "new and changed images"),
    ):
        if rate.fraction > job.max_failed:
            detail = f"{rate.failed_count:,} of {rate.row_count:,}"
            if rate.unread_row_count:
                detail = f"{rate.unread_fraction:.2%} of their containers' bytes are unreadable"
            error = TooManyFailedError(
                f"{rate.fraction:.2%} of the {noun} failed ({detail}), which is more than "
                f"--max-failed ({100 * job.max_failed:g}%). --retry-failed retries them."
            )
            error.summary = summary
            raise error
