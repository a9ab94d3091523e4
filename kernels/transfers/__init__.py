"""The transfer scheduler, which orders copies between devices."""
