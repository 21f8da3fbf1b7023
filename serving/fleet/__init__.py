"""The Fleet: the Serve deployment that owns the live config and makes Ray follow the plan.

Where an engine is placed, and when it is restarted, is decided in `serving.plan`. This package
observes the cluster and carries those decisions out. Start at `reconciler`, which runs the loop.

| Module       | Job                                                                  |
|--------------|----------------------------------------------------------------------|
| `deployment` | What the Router calls                                                |
| `operations` | The admin operations: status, changes of config, rollback and logs   |
| `reconciler` | The loop: observe, plan, commit, publish                             |
| `actors`     | Asks the keeper for actors, starts their engines and watches them    |
| `hooks`      | Runs the launch plugins, which build each engine's command line      |
| `scalers`    | Feeds the routers' traffic to each model's autoscaler                |
| `publisher`  | Tells the routers which engines they may use                         |
| `cluster`    | Reads Ray's nodes, and asks its autoscaler for more                  |
| `keeper`     | The detached actor that owns the engines, so they outlive the Fleet  |
| `state`      | All that the keeper saves for the next Fleet                         |
"""
