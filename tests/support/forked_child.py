"""Code that the fork tests run in a child process."""

from gpucluster import CudaUnavailableError, KMeans, dispatch


def fit_on_each_device():
    dispatch.MIN_GPU_WORK = -float("inf")  # only a child process calls this
    outcomes = []
    for device in "auto", "cuda":
        try:
            outcomes.append(KMeans(2, device=device).fit([[0.0], [1.0], [5.0]]).device_)
        except CudaUnavailableError as error:
            outcomes.append(str(error))
    return outcomes
