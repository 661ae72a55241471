"""The dialects that clients speak, and the one form of request and output behind them."""
