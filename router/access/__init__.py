"""Who may call, and what each tenant may ask for."""
