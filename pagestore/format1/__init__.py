"""All that exists only so that values which format 1 stored keep loading. Nothing here writes."""
