"""What is decided by looking at waiting demand as a whole: holds, backfill, evictions and rescinds."""
