"""Tables: CSV, TSV and Parquet files, and saved Hugging Face data sets."""
