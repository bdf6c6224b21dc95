"""The `corpus-clusters` job: gather concepts, embed them and cluster them."""
