"""What the Router shows its operator. It reads snapshots and records, and decides nothing.

- `metrics` and `epp_metrics` count for `/metrics`, and `engine_metrics` adds the engines' own.
  They use `metric_families`, and `exposition` writes the page.
- `status` gives the Router's part of `/admin/status`.
- `explain` remembers requests for `sluice explain` and `sluice requests`. `phases` splits a
  request's time, and `diagnosis` says why it was slow.
- `tracing` turns `spans` on. These two run in the gateways.
- `history` samples each flow's `flow_stats`, `overview` turns the samples into `/admin/overview`,
  and the page in `static/` draws that.
"""
