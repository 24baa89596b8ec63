"""Passing the command's signals on to the replicas."""

import signal
import time
from typing import Any

from ray import serve

from modelkiln.contract import progress
from modelkiln.contract.command import print_error
from modelkiln.contract.errors import ModelkilnError, ToolError
from modelkiln.engine.cluster.replica import CALL_SECONDS
from modelkiln.engine.server.settings import Settings

_TICK_SECONDS, _TICKS_A_LOOK = 0.1, 20
_POLL_SECONDS, _RELOAD_SECONDS = 2, 600


class Supervisor:
    """It takes signals from when it is made."""

    def __init__(self, name: str, handle: Any, settings: Settings) -> None:
        self._name, self._handle, self._settings = name, handle, settings
        self._stops, self._stale, self._healthy = 0, False, True
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_stops", self._stops + 1))
        # With nothing to load again, a closed terminal should not leave the application behind.
        if settings.adapters:
            signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_stale", True))
        elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))

    def run(self) -> None:
        ticks = 0
        while not self._stops:
            time.sleep(_TICK_SECONDS)
            if self._stale:
                self._stale = False
                self._reload()
            if (ticks := ticks + 1) % _TICKS_A_LOOK == 0:
                self._look()
        self._drain()

    def _look(self) -> None:
        if (application := serve.status().applications.get(self._name)) is None:
            raise ToolError(f"Something else has deleted {self._name} from the Ray cluster.")
        healthy = application.status == "RUNNING"
        if healthy != self._healthy:
            lost = "A replica is lost, and Ray is starting another."
            progress.note("All replicas are running again." if healthy else lost)
        self._healthy = healthy

    def _reload(self) -> None:
        for name in self._settings.adapters:
            found = self._ask("reload", name, seconds=_RELOAD_SECONDS)
            for error in (errors := {str(error) for error in found if error is not None}):
                print_error(ModelkilnError(error))
            if not errors:
                progress.note(f"Loaded the adapter {name} again.")

    def _drain(self) -> None:
        """Serve's own drain ends by killing, which would leave clients without an error."""
        progress.note("Finishing the requests in progress. A second signal ends them.")
        end = time.monotonic() + self._settings.drain_timeout
        while self._stops == 1 and time.monotonic() < end:
            found = self._ask("drain", False, seconds=_POLL_SECONDS)
            if not any(isinstance(each, int | TimeoutError) and each for each in found):
                return
            time.sleep(_TICK_SECONDS)
        self._ask("drain", True)

    def _ask(self, method: str, argument: object, seconds: float = CALL_SECONDS) -> list[Any]:
        """Each replica's answer or exception."""
        try:
            asked = self._handle.broadcast(method, argument)
            return list(asked.results(timeout_s=seconds, return_exceptions=True))
        except TimeoutError:
            return [TimeoutError(f"A replica did not answer within {seconds:g} seconds.")]
        except serve.exceptions.RayServeException as error:  # none is running
            return [error]
