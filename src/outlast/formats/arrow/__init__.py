"""Parquet, Arrow and Hugging Face datasets. pyarrow is imported only when one is met."""
