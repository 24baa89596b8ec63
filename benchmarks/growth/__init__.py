"""How time and memory grow when the job is ten times as large."""
