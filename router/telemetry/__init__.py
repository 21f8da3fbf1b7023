"""What the Router shows its operator. It reads snapshots and records, and decides nothing.

- `metrics` and `epp_metrics` count for `/metrics`, with `metric_families`; `exposition` writes it.
- `status` gives the Router's part of `/admin/status`.
- `explain` remembers requests for `sluice explain`.
- `history` samples each flow's `flow_stats`, `overview` turns the samples into `/admin/overview`,
  and the page in `static/` draws that.
"""
