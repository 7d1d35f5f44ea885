"""The planner's rules, which make every automatic choice. `base.Level` says which rule wins."""

from anysize.plan.rules import instance, keypoints, semantic

TASK_RULES = {"semantic": semantic.RULES, "instance": instance.RULES, "keypoints": keypoints.RULES}
