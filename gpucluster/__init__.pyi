from .accel import patch_sklearn as patch_sklearn
from .accel import unpatch_sklearn as unpatch_sklearn
from .backend import CudaUnavailableError as CudaUnavailableError
from .backend import get_memory_budget as get_memory_budget
from .backend import get_num_threads as get_num_threads
from .backend import set_memory_budget as set_memory_budget
from .backend import set_num_threads as set_num_threads
from .cluster import DBSCAN as DBSCAN
from .cluster import HDBSCAN as HDBSCAN
from .cluster import AffinityPropagation as AffinityPropagation
from .cluster import AgglomerativeClustering as AgglomerativeClustering
from .cluster import Birch as Birch
from .cluster import FeatureAgglomeration as FeatureAgglomeration
from .cluster import KMeans as KMeans
from .cluster import MeanShift as MeanShift
from .cluster import MiniBatchKMeans as MiniBatchKMeans
from .cluster import SpectralClustering as SpectralClustering
from .metrics._neighbors import kneighbors as kneighbors
from .persistence import load as load
from .persistence import save as save
from .quantize import VectorQuantizer as VectorQuantizer
from .quantize import quantize_audio as quantize_audio
from .quantize import quantize_image as quantize_image
from .selection import choose_k as choose_k

__version__: str
