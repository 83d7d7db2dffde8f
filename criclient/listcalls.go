package criclient

import runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

func (c *Client) containersCall(filter *runtimeapi.ContainerFilter) listCall {
	return listCall{
		conn:          c.runtimeConn,
		streamMethod:  runtimeapi.RuntimeService_StreamContainers_FullMethodName,
		streamRequest: &runtimeapi.StreamContainersRequest{Filter: filter},
		unaryMethod:   runtimeapi.RuntimeService_ListContainers_FullMethodName,
		unaryRequest:  &runtimeapi.ListContainersRequest{Filter: filter},
	}
}

func (c *Client) sandboxesCall(filter *runtimeapi.PodSandboxFilter) listCall {
	return listCall{
		conn:          c.runtimeConn,
		streamMethod:  runtimeapi.RuntimeService_StreamPodSandboxes_FullMethodName,
		streamRequest: &runtimeapi.StreamPodSandboxesRequest{Filter: filter},
		unaryMethod:   runtimeapi.RuntimeService_ListPodSandbox_FullMethodName,
		unaryRequest:  &runtimeapi.ListPodSandboxRequest{Filter: filter},
	}
}

func (c *Client) containerStatsCall(filter *runtimeapi.ContainerStatsFilter) listCall {
	return listCall{
		conn:          c.runtimeConn,
		streamMethod:  runtimeapi.RuntimeService_StreamContainerStats_FullMethodName,
		streamRequest: &runtimeapi.StreamContainerStatsRequest{Filter: filter},
		unaryMethod:   runtimeapi.RuntimeService_ListContainerStats_FullMethodName,
		unaryRequest:  &runtimeapi.ListContainerStatsRequest{Filter: filter},
	}
}

func (c *Client) sandboxStatsCall(filter *runtimeapi.PodSandboxStatsFilter) listCall {
	// Given no filter at all, containerd 1.6 fails on any sandbox that is not ready.
	if filter == nil {
		filter = &runtimeapi.PodSandboxStatsFilter{}
	}
	return listCall{
		conn:          c.runtimeConn,
		streamMethod:  runtimeapi.RuntimeService_StreamPodSandboxStats_FullMethodName,
		streamRequest: &runtimeapi.StreamPodSandboxStatsRequest{Filter: filter},
		unaryMethod:   runtimeapi.RuntimeService_ListPodSandboxStats_FullMethodName,
		unaryRequest:  &runtimeapi.ListPodSandboxStatsRequest{Filter: filter},
	}
}

func (c *Client) sandboxMetricsCall() listCall {
	return listCall{
		conn:          c.runtimeConn,
		streamMethod:  runtimeapi.RuntimeService_StreamPodSandboxMetrics_FullMethodName,
		streamRequest: &runtimeapi.StreamPodSandboxMetricsRequest{},
		unaryMethod:   runtimeapi.RuntimeService_ListPodSandboxMetrics_FullMethodName,
		unaryRequest:  &runtimeapi.ListPodSandboxMetricsRequest{},
	}
}

func (c *Client) imagesCall(filter *runtimeapi.ImageFilter) listCall {
	return listCall{
		conn:          c.imageConn,
		streamMethod:  runtimeapi.ImageService_StreamImages_FullMethodName,
		streamRequest: &runtimeapi.StreamImagesRequest{Filter: filter},
		unaryMethod:   runtimeapi.ImageService_ListImages_FullMethodName,
		unaryRequest:  &runtimeapi.ListImagesRequest{Filter: filter},
	}
}
