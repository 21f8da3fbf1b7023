"""The usage ledger: a row for each request, and totals for each day, in one SQLite file.

A request is billed once, when it ends. The Router makes a `billing.UsageRow` of the request's
record and passes it to `ledger.UsageLedger.record`. A thread then writes the row, and adds it to
its day's totals, in one transaction.

    billing   what a request is billed, and how requests add up
    ledger    takes rows from the Router and gets them into the file, whatever the disk does
    carryover tells the flow core what tenants have used, by the ledger
    gpu_time  measures how long each model holds GPUs
    database  opens the file, and has the SQL that reads and writes it
    formats   the file's tables, and the steps from one format to the next
    report    totals as `/admin/usage` and `sluice usage` give them
    dates     the date parser of those two, which trace files use too
"""
