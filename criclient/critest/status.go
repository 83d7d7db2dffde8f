package critest

import (
	"context"
	"slices"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// SetCondition adds a condition to the answer to Status, or replaces the one of
// its type. At the start, RuntimeReady and NetworkReady are true.
func (r *Runtime) SetCondition(condition *runtimeapi.RuntimeCondition) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.conditions = slices.Clone(r.conditions) // a response may still hold the old ones
	if i := r.conditionIndex(condition.GetType()); i >= 0 {
		r.conditions[i] = condition
	} else {
		r.conditions = append(r.conditions, condition)
	}
}

// PodCIDR returns what UpdateRuntimeConfig last set.
func (r *Runtime) PodCIDR() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.podCIDR
}

func (r *Runtime) conditionIndex(kind string) int {
	return slices.IndexFunc(r.conditions, func(c *runtimeapi.RuntimeCondition) bool { return c.GetType() == kind })
}

func (r *Runtime) networkReady() bool {
	return r.conditions[r.conditionIndex(runtimeapi.NetworkReady)].GetStatus()
}

func (r runtimeService) Version(context.Context, *runtimeapi.VersionRequest) (*runtimeapi.VersionResponse, error) {
	return &runtimeapi.VersionResponse{Version: "0.1.0", RuntimeName: "critest", RuntimeVersion: "1.0.0", RuntimeApiVersion: "v1"}, nil
}

func (r runtimeService) Status(context.Context, *runtimeapi.StatusRequest) (*runtimeapi.StatusResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	response := &runtimeapi.StatusResponse{Status: &runtimeapi.RuntimeStatus{Conditions: r.conditions}}
	if !r.legacy {
		response.RuntimeHandlers, response.Features = r.opts.Handlers, r.opts.Features
	}
	return response, nil
}

func (r runtimeService) RuntimeConfig(context.Context, *runtimeapi.RuntimeConfigRequest) (*runtimeapi.RuntimeConfigResponse, error) {
	return r.opts.RuntimeConfig, nil
}

func (r runtimeService) UpdateRuntimeConfig(_ context.Context, request *runtimeapi.UpdateRuntimeConfigRequest) (*runtimeapi.UpdateRuntimeConfigResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if cidr := request.GetRuntimeConfig().GetNetworkConfig().GetPodCidr(); cidr != "" {
		r.podCIDR = cidr
	}
	return &runtimeapi.UpdateRuntimeConfigResponse{}, nil
}
