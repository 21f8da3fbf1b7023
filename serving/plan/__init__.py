"""The planner, which decides what the fleet does next: records in, actions out, and no I/O.

| To find                                        | Read                           |
|------------------------------------------------|--------------------------------|
| The order of one planning pass                 | `planner.plan`                 |
| Where an engine is placed                      | `placement.Placer`             |
| Who may take a GPU from whom                   | `claims`, `eviction.Evictor`   |
| How many sleepers a GPU can hold               | `sharing.Shares`               |
| Which sleeper is awake                         | `turns.Turns`                  |
| How traffic reaches the records                | `scaling`, `usage`             |
| How its nodes and GPUs are chosen              | `capacity.Capacity.take`       |
| Where an engine is started and stopped         | `lifecycle.advance`            |
| Where a failed engine is restarted             | `lifecycle.recover`            |
| Where replicas are added and removed           | `replica_set.scale`            |
| Where a new revision replaces an old one       | `rollout.RollingUpdater`       |
| What is recorded, and the terms used for it    | `records`                      |
| How each decision changes the records          | `actions`                      |

`serving.fleet` runs the planner and makes Ray follow the records.
"""
