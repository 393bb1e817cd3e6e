"""SHT's solidity labels and their loss."""
