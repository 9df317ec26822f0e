"""Every decision about a run, as a pure function from a state and an input to a state and actions."""

from tflaunch.supervisor.policy import faults
from tflaunch.supervisor.policy.state import Action, Input, State
from tflaunch.supervisor.policy.workers import WorkerDecision


def decide(state: State, event: Input, now: float, host: str = "") -> tuple[State, list[Action]]:
    """`host` is the one that the event comes from or is about."""
    if state.phase == "ended" or event.get("attempt", state.attempt) != state.attempt:
        return state, []
    decision = WorkerDecision(state.copy(), now)
    match event["type"]:
        case "begin":
            for name in state.hosts:
                decision.connect(name)
        case "tick":
            decision.on_tick()
        case "woke":
            decision.on_woke(event["seconds"])
        case "skip":
            decision.state.attempt = max(state.attempt, event["past"])
        case "stop" | "terminated":
            decision.on_stop(force=bool(event.get("force")))
        case "scale":
            decision.on_scale(event["workers"])
        case "abort":
            decision.end("failed", event["message"])
        case "admitted":
            decision.on_admitted(host, event["slots"])
        case "pause":
            decision.on_pause(host)
        case "lost":
            decision.lose(host, event["reason"])
        case "unusable":
            decision.on_unusable(host, event["reason"], event.get("detail", ""))
        case "beat":
            decision.on_beat(host, event["workers"])
        case "cleared":
            decision.cleared(host)
        case "collected":
            decision.finish()
        case "stack":
            decision.on_stack(event["rank"], event["stack"])
        case "again":
            decision.on_again(event)
        case "done" if decision.live:
            decision.on_done(event["rank"])
        case "stopped" if decision.live:
            decision.on_stopped(host, event)
        case "error" if decision.live:
            decision.accuse(faults.raised(state, event), victim=event["victim"])
        case "exited" if decision.live:
            decision.on_exited(event)
        case "frozen" if decision.live:
            decision.on_frozen(event["rank"])
        case unknown if unknown not in ("done", "stopped", "error", "exited", "frozen"):
            raise ValueError(f"unknown message: {unknown}")
    return decision.state, decision.actions
