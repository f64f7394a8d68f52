"""What the fork server imports of ours: all that a worker's first trial would."""

import orchestrator.baselines.own_metrics
import orchestrator.cluster.process_group
import orchestrator.cluster.worker
import orchestrator.data.loader.rows
import orchestrator.data.prepare.prepared
import orchestrator.inference.ensemble
import orchestrator.inference.sample_outputs
import orchestrator.training.folds
import orchestrator.training.sensitivity
import orchestrator.usercode.isolation
import orchestrator.worker.diagnosis  # noqa: F401
