"""Front ends in processes of their own. `hub` is the Router's side, and `remote` a gateway's."""
