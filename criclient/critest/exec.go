package critest

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func (r runtimeService) ExecSync(ctx context.Context, request *runtimeapi.ExecSyncRequest) (*runtimeapi.ExecSyncResponse, error) {
	r.mu.Lock()
	c, err := r.runningContainer(request.GetContainerId())
	r.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if c.behavior.Exec == nil {
		return &runtimeapi.ExecSyncResponse{}, nil
	}
	if timeout := seconds(request.GetTimeout()); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	response, err := c.behavior.Exec(ctx, request.GetCmd())
	if ctx.Err() != nil {
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	return response, err
}

func (r runtimeService) Exec(_ context.Context, request *runtimeapi.ExecRequest) (*runtimeapi.ExecResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, err := r.runningContainer(request.GetContainerId()); err != nil {
		return nil, err
	}
	url, err := r.streamingURL("exec", request.GetContainerId())
	return &runtimeapi.ExecResponse{Url: url}, err
}

func (r runtimeService) Attach(_ context.Context, request *runtimeapi.AttachRequest) (*runtimeapi.AttachResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, err := r.runningContainer(request.GetContainerId()); err != nil {
		return nil, err
	}
	url, err := r.streamingURL("attach", request.GetContainerId())
	return &runtimeapi.AttachResponse{Url: url}, err
}

func (r runtimeService) PortForward(_ context.Context, request *runtimeapi.PortForwardRequest) (*runtimeapi.PortForwardResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, err := r.readySandbox(request.GetPodSandboxId()); err != nil {
		return nil, err
	}
	url, err := r.streamingURL("portforward", request.GetPodSandboxId())
	return &runtimeapi.PortForwardResponse{Url: url}, err
}

func (r *Runtime) streamingURL(kind, id string) (string, error) {
	if r.opts.StreamingURL == "" {
		return "", status.Error(codes.Unimplemented, "critest: Options.StreamingURL is not set")
	}
	return r.opts.StreamingURL + "/" + kind + "/" + id, nil
}
