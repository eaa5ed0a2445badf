"""Pages: their ids, their stored forms, and the contract that backends fulfil."""
