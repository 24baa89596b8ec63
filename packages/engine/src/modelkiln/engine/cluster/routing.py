"""Which replica gets a request."""

import random
from typing import Any

from ray.serve.request_router import FIFOMixin, RequestRouter


class LeastBusy(FIFOMixin, RequestRouter):  # type: ignore[misc]
    """Offers Serve every replica, of which it takes the one with the fewest requests.

    Serve's own router keeps to the proxy's node until the replicas there are full. Ours never seem
    so, as they answer 429 themselves, and the other nodes would stay idle.
    """

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # or Serve spins while all fail
        return [random.sample(candidate_replicas, len(candidate_replicas))]
