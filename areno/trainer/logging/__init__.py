"""What a run tells while it trains: the journal makes the records, and listeners take them."""
