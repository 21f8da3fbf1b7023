"""Each tenant's own limits, over all models: `accounts` has the quotas, `lines` the concurrency."""
