"""The adapter behind `record_pass(outputs=)`, whose programs are the user's callbacks."""
