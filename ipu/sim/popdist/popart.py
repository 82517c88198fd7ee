"""popdist.popart."""

from __future__ import annotations

from typing import Any

from ipu import instances


def configureSessionOptions(opts: Any) -> None:
    """Set the replicas of this instance, and their place among the job's."""
    total, local, offset = instances.current().replicas()
    opts.enableReplicatedGraphs, opts.replicatedGraphCount = local > 1, local
    if total > local:
        opts.enableDistributedReplicatedGraphs = True
        opts.globalReplicationFactor, opts.globalReplicaOffset = total, offset
