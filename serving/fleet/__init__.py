"""The Fleet: the Serve deployment that owns the live config and makes Ray follow the plan.

Where an engine is placed, and when it is restarted, is decided in `serving.plan`. This package
observes the cluster and carries those decisions out. Start at `reconciler`, which runs the loop.

| Module           | Job                                                                 |
|------------------|---------------------------------------------------------------------|
| `deployment`     | What the Router calls                                               |
| `operations`     | The admin operations: status, changes of config, rollback and logs  |
| `key_operations` | The admin operations on API keys                                    |
| `preview`        | What a new config would restart, take down or find no room for      |
| `rollback`       | Builds the config that a rollback puts in force                     |
| `stale_files`    | Finds the later changes that a file would undo                      |
| `history`        | The record of changes                                               |
| `reconciler`     | The loop: observe, plan, commit, publish                            |
| `actors`         | Asks the keeper for actors, starts their engines and watches them   |
| `hooks`          | Runs the launch plugins, which build each engine's command line     |
| `weights`        | Fetches new weights while the old engine still serves               |
| `scalers`        | Feeds the routers' traffic to each model's autoscaler               |
| `publisher`      | Tells the routers which engines they may use                        |
| `cluster`        | Reads Ray's nodes, and asks its autoscaler for more                 |
| `keeper`         | The detached actor that owns the engines, so they outlive the Fleet |
| `state`          | All that the keeper saves for the next Fleet                        |
"""
