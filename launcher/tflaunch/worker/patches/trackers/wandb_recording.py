"""One open W&B run of the chief's, and its file.

W&B cannot append to a `.wandb` file. So a later attempt sets the old one aside, and hands its records to the new one.
"""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import ConfigRecord, HistoryRecord, Record

from tflaunch.store.files import write_atomically
from tflaunch.worker.core.runtime import run
from tflaunch.worker.patches.trackers import siblings
from tflaunch.worker.patches.trackers.session import session
from tflaunch.worker.patches.trackers.wandb_file import Reader, UnknownFormat
from tflaunch.worker.patches.trackers.wandb_history import History

WRITE_TIME = 120.0
# Beside the history and the summary. A server may have had a record, so it is sent only those that do no harm twice.
CARRIED_ONLINE = ("metric", "files")
CARRIED_OFFLINE = (*CARRIED_ONLINE, "config", "artifact", "alert", "stats", "output_raw", "output_logger")


def set_aside(file: Path) -> None:
    if file.exists():
        file.rename(f"{file}.before-{run.attempt}")


def _earlier_files(file: Path) -> list[Path]:
    found = (path for path in file.parent.iterdir() if path.name.startswith(f"{file.name}.before-"))
    return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))


class Recording:
    def __init__(self, name: str, theirs: Any) -> None:
        self.name, self.run, self._interface = name, theirs, theirs._interface
        self.history = History(name, session().repeats, self._publish_report)
        self._file = Path(theirs.settings.sync_file)
        self._held = Path(f"{self._file}.open-row")  # a copy of a row that is carried over, but not yet written
        self._reader, self._is_written = Reader(self._file), True

    def carry_over(self) -> None:
        if not (earlier := _earlier_files(self._file)):
            return
        try:
            self._carry(record for path in earlier for record in Reader(path).records())
        except UnknownFormat as error:
            run.notice(f"cannot read {error}, so the W&B run may lack or repeat rows of earlier attempts")
            return
        if self.run.offline and self.wait_until_written():
            for path in earlier:
                path.unlink()

    def _carry(self, records: Iterator[Any]) -> None:
        rows, summaries, open_step, is_finishing = {}, [], None, False
        if self._held.exists():
            held = HistoryRecord.FromString(self._held.read_bytes())
            rows[open_step := held.step.num] = held
        for record in records:
            run.progress.tick()
            match record.WhichOneof("record_type"):
                case "header":
                    is_finishing = False
                case "telemetry":
                    is_finishing = record.telemetry.feature.finish
                case "history":
                    rows[step := record.history.step.num] = record.history
                    # A row that only the run's end has closed. The script may have more for its step.
                    open_step = step if is_finishing else None if step == open_step else open_step
                case "summary" if record._info.stream_id:  # the script's own. W&B makes the others from the rows
                    summaries.append(record)
                case kind if kind in (CARRIED_OFFLINE if self.run.offline else CARRIED_ONLINE) and not record.uuid:
                    self._publish(record)
        first_missing, last = self.run.step, max(rows, default=None)
        for step in sorted(rows):
            run.progress.tick()
            self.history.carry(rows[step], is_missing=step >= first_missing, stays_open=step == last == open_step)
        if last is not None and last == open_step:
            write_atomically(self._held, rows[last].SerializeToString())
        for record in summaries:
            self._publish(record)

    def wait_until_written(self) -> bool:
        """W&B writes records in order, so this waits for an empty one to show in the file."""
        if self._is_written or self.run.settings.x_skip_transaction_log:
            return True
        self._is_written, token = True, uuid.uuid4().hex
        self._interface._publish(Record(config=ConfigRecord(), uuid=token))

        def has_shown() -> bool:
            return self.run._is_finished or any(record.uuid == token for record in self._reader.records())

        try:
            return siblings.wait_until(has_shown, WRITE_TIME)
        except UnknownFormat:
            return False

    def closed(self) -> None:
        self._held.unlink(missing_ok=True)

    def _publish_report(self, request: Any) -> None:
        self._publish(self._interface._make_request(partial_history=request))

    def _publish(self, record: Any) -> None:
        record.ClearField("num")
        record.control.ClearField("mailbox_slot")
        self._interface._publish(record)
        self._is_written = False
