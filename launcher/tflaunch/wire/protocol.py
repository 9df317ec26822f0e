# ruff: noqa: F401
"""TEMPORARY: use tflaunch.wire.settings, .messages, .events and .channel."""

from typing import Any

from tflaunch.wire.channel import encode
from tflaunch.wire.events import EVENT_MARK
from tflaunch.wire.messages import BEAT_INTERVAL, END_OF_OUTPUT, is_peer_error
from tflaunch.wire.settings import ALLREDUCE_PROGRAM, INPUT_MODES, SETTINGS_VARIABLE, Training, WorkerSettings

Message = dict[str, Any]
