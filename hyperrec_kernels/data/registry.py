"""Where each public data set is published, and whom to credit for it."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class RemoteFile(NamedTuple):
    """A path in a repository. `member` names the file to take from it if it is a zip."""

    path: str
    sha256: str
    member: str | None = None


class PublicDataset(NamedTuple):
    """`origin` is a GitHub owner/repository/commit; `files` has `Dataset.from_files`'s names."""

    credit: str
    origin: str
    files: Mapping[str, RemoteFile]
    options: Mapping[str, Any] = {}


_LASTFM = "Last.fm (www.lastfm.com), HetRec 2011, by Cantador et al.; non-commercial use only"
_SNAP = "the Stanford Network Analysis Project (SNAP)"

REGISTRY = {
    "filmtrust": PublicDataset(
        "FilmTrust, by Guo, Zhang and Yorke-Smith (2013)",
        "Coder-Yu/QRec/a141bb37cb7706b2f53b2eed5843de3269f9f37f",
        {
            "path": RemoteFile(
                "dataset/FilmTrust/ratings.txt",
                "241167424e24d588e8871d68641e94ead98d5b3a4f0db01ef3181a74ad35e7a1",
            ),
            "social": RemoteFile(
                "dataset/FilmTrust/trust.txt",
                "64573a033add72b988a0fb140fdbc0ad3464cb9821f940007aff6fda44b09603",
            ),
        },
    ),
    "lastfm": PublicDataset(
        _LASTFM,
        "Coder-Yu/QRec/734bcdb59796020fa0f0825ef8ae85703c774967",
        {
            "path": RemoteFile(
                "dataset/lastfm-2k/user_artists.dat",
                "254272fa721c3935e8be286d28c051b206844307128698ab4eaa41d483379416",
            ),
            "social": RemoteFile(
                "dataset/lastfm-2k/user_friends.dat",
                "0360883a3557776e04fdebda851f2e5dd23e796cad7059b968acdebd528d13fa",
            ),
        },
    ),
    "lastfm-recbole": PublicDataset(
        _LASTFM,
        "Sherry-XLL/Social-Datasets/5794fe70938381f6d676c02c1c9126443bd6f505",
        {
            "path": RemoteFile(
                "lastfm/lastfm.inter",
                "687210ce861efd91f2ae2cfb68cc77b1b5ea86dd9d1d8ff6e2c57d5f77892b90",
            ),
            "social": RemoteFile(
                "lastfm/lastfm.net",
                "91688c7825aef21a0b0ddfaa9119e5aa8826d985ad8f203e7e96dd3edad56ce0",
            ),
        },
    ),
    "lastfm-adagcl": PublicDataset(
        f"{_LASTFM}; split by Jiang et al. (2023)",
        "HKUDS/AdaGCL/bfb4cdfcf15f7f01d97fdc369a7ae5f81b9f095e",
        {
            "path": RemoteFile(
                "Datasets/lastFM/trnMat.pkl",
                "74834e3bd07f34df9a2cab523256b0bba0990ad7cae3b3cb247397ec8b28077b",
            ),
            "valid": RemoteFile(
                "Datasets/lastFM/valMat.pkl",
                "dc772c1ca8fc797534351e2044bc623f261ed29dbc9ac1bb5c9cf2279ff3102c",
            ),
            "test": RemoteFile(
                "Datasets/lastFM/tstMat.pkl",
                "1106ce4246a8b058e4f87bbcb5ccb7c7a7f5b3f580d84ac3f54b77c29a4023bf",
            ),
        },
    ),
    "yelp-sparse": PublicDataset(
        "Yelp; split by Jiang et al. (2023)",
        "HKUDS/AdaGCL/bfb4cdfcf15f7f01d97fdc369a7ae5f81b9f095e",
        {
            "path": RemoteFile(
                "Datasets/sparse_yelp/trnMat.pkl",
                "299c23b93952c3e4553c17d004a69651fda9419cfcbbce70df9c3f539de4ff43",
            ),
            "valid": RemoteFile(
                "Datasets/sparse_yelp/valMat.pkl",
                "c27cb28baba07184fa0331412ec7ec64e462b435b29483a94285f525fab74eb9",
            ),
            "test": RemoteFile(
                "Datasets/sparse_yelp/tstMat.pkl",
                "289b445aab82a5059dfd9585f7dec289fd5963a56891e58ea372da5b5edd8d8a",
            ),
        },
    ),
    "yelp-social": PublicDataset(
        "Yelp; prepared by Yu et al. (2021) and Yang et al. (2024)",
        "yimutianyang/KDD24-GBSR/881d712313f6b5536dfdb67554675b060f68a618",
        {
            "path": RemoteFile(
                "datasets/yelp/traindata.npy",
                "cf55abb8a45b2d84c47f0196fbde815f6d3e47adab48b2d28fe91ec86a9b491a",
            ),
            "test": RemoteFile(
                "datasets/yelp/testdata.npy",
                "0ae9386b181e3e7f4889aba6ef6af8a0808dc962a576ae960c592820ebfe6da4",
            ),
            "social": RemoteFile(
                "datasets/yelp/user_users_d.npy",
                "5530276500bfea6f232a6d63c0c4d2cf013233ae2a7820699fc5e6e3a8db2930",
            ),
        },
    ),
    "ciao": PublicDataset(
        "Ciao, by Tang et al. (2012)",
        "Wang-Shuo/GraphRec_PyTorch/5768c61f66b238dc057c09535b00eec687daac2c",
        {
            "path": RemoteFile(
                "datasets/Ciao/rating.mat",
                "aa793568686285a93286ba9e56954fcce347370ad2e58c785760362ab12d2c2c",
            ),
            "social": RemoteFile(
                "datasets/Ciao/trustnetwork.mat",
                "0a8963ed22e6b534ce8d14e478f54ce0af6f5a3440a67ed5a35e62486580ce3a",
            ),
        },
        {"rating_column": 4},
    ),
    "gowalla": PublicDataset(
        "Gowalla, by Cho et al. (2011); split by He et al. (2020)",
        "maenzhier/grecx_datasets/408a608130c78647f454b1f0a644fc3e2eee9aeb",
        {
            "path": RemoteFile(
                "gowalla/light_gcn_gowalla.zip",
                "f355ac556356101821d3fceb5b1ed6d50e1d2e437ab269fd604de3deb8a65f09",
                "train.txt",
            ),
            "test": RemoteFile(
                "gowalla/light_gcn_gowalla.zip",
                "f355ac556356101821d3fceb5b1ed6d50e1d2e437ab269fd604de3deb8a65f09",
                "test.txt",
            ),
        },
    ),
    "movietweetings": PublicDataset(
        "MovieTweetings 10K, by Dooms et al.; MIT licence",
        "RodolfoViana/MovieTweetings/004a80f1b271e900eea5a5e4b8b7ac6111db8095",
        {
            "path": RemoteFile(
                "snapshots/10K/ratings.dat",
                "bf313a3b00f2d58ab6cbceb7f1a5f9b6fe46ae4453856773267b37a3701b105b",
            ),
        },
    ),
    "wiki-vote": PublicDataset(
        _SNAP,
        "westoncadena/scc-ygm/7db343f327a28707ab65050cb34d9222c58d0836",
        {
            "social": RemoteFile(
                "data/Wiki-Vote.txt",
                "e0744ea267e7a3348836784097329081d885dcd1b18c0cbad5254b4675ae2309",
            ),
        },
    ),
    "email-eu-core": PublicDataset(
        _SNAP,
        "ebrahimirannezhad/AIi_InSocialNetwork/0c0c4f9aaff96e8f76f946fd935a5a129e6e6230",
        {
            "social": RemoteFile(
                "email-Eu-core.txt.gz",
                "4b47acdb80197b085fe63c819c357ae488131ee904ed93d1b219a68b0f9e245f",
            ),
        },
    ),
    "soc-epinions1": PublicDataset(
        _SNAP,
        "airoldilab/SAS/3ea0256ff23e6eab42281feea594310caf7ad29a",
        {
            "social": RemoteFile(
                "data/soc-Epinions1.mat",
                "ecfc2478e043ed7267567b14c4ded41f22f712883ffc60405629f89ad004f11a",
            ),
        },
    ),
}
