// Package cristatus tells a heartbeat about a CRI runtime: its version, health,
// handlers and images. It is apart from package heartbeat so that a node with
// another kind of runtime links no CRI.
//
//	beat, err := heartbeat.New(nodeName, cristatus.Runtime(client), heartbeat.Options{API: restConfig})
package cristatus

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/node/heartbeat"
)

// Client is the part of a criclient.Client that is used here.
type Client interface {
	RuntimeService() runtimeapi.RuntimeServiceClient
	Images(ctx context.Context, filter *runtimeapi.ImageFilter) iter.Seq2[*runtimeapi.Image, error]
}

// Runtime returns the client's runtime as a heartbeat sees it. It is a
// [heartbeat.ImageLister] and a [heartbeat.PodCIDRSetter] too.
func Runtime(client Client) heartbeat.Runtime { return criRuntime{client} }

type criRuntime struct{ client Client }

func (r criRuntime) Status(ctx context.Context) (heartbeat.RuntimeStatus, error) {
	version, err := r.client.RuntimeService().Version(ctx, &runtimeapi.VersionRequest{})
	if err != nil {
		return heartbeat.RuntimeStatus{}, err
	}
	reply, err := r.client.RuntimeService().Status(ctx, &runtimeapi.StatusRequest{})
	if err != nil {
		return heartbeat.RuntimeStatus{}, err
	}
	status := heartbeat.RuntimeStatus{
		Version:         version.GetRuntimeName() + "://" + version.GetRuntimeVersion(),
		NotReady:        conditionFault(reply.GetStatus(), runtimeapi.RuntimeReady),
		NetworkNotReady: conditionFault(reply.GetStatus(), runtimeapi.NetworkReady),
	}
	for _, handler := range reply.GetRuntimeHandlers() {
		status.Handlers = append(status.Handlers, v1.NodeRuntimeHandler{
			Name: handler.GetName(),
			Features: &v1.NodeRuntimeHandlerFeatures{
				RecursiveReadOnlyMounts: new(handler.GetFeatures().GetRecursiveReadOnlyMounts()),
				UserNamespaces:          new(handler.GetFeatures().GetUserNamespaces()),
			},
		})
	}
	// containerd lists them in map order.
	slices.SortFunc(status.Handlers, func(a, b v1.NodeRuntimeHandler) int { return cmp.Compare(a.Name, b.Name) })
	if features := reply.GetFeatures(); features != nil {
		status.Features = &v1.NodeFeatures{SupplementalGroupsPolicy: new(features.GetSupplementalGroupsPolicy())}
		status.MountOptions = features.GetMountOptions()
		status.UserNamespacesHostNetwork = features.GetUserNamespacesHostNetwork()
	}
	return status, nil
}

func conditionFault(status *runtimeapi.RuntimeStatus, kind string) error {
	for _, c := range status.GetConditions() {
		if c.GetType() != kind {
			continue
		}
		if c.GetStatus() {
			return nil
		}
		return fmt.Errorf("%s=false reason:%s message:%s", kind, c.GetReason(), c.GetMessage())
	}
	return fmt.Errorf("the runtime reports no %s condition", kind)
}

func (r criRuntime) Images(ctx context.Context) ([]v1.ContainerImage, error) {
	var images []v1.ContainerImage
	for image, err := range r.client.Images(ctx, nil) {
		if err != nil {
			return nil, err
		}
		digests, tags := slices.Sorted(slices.Values(image.GetRepoDigests())), slices.Sorted(slices.Values(image.GetRepoTags()))
		images = append(images, v1.ContainerImage{Names: append(digests, tags...), SizeBytes: int64(image.GetSize())})
	}
	return images, nil
}

func (r criRuntime) SetPodCIDRs(ctx context.Context, cidrs []netip.Prefix) error {
	texts := make([]string, len(cidrs))
	for i, cidr := range cidrs {
		texts[i] = cidr.String()
	}
	_, err := r.client.RuntimeService().UpdateRuntimeConfig(ctx, &runtimeapi.UpdateRuntimeConfigRequest{
		RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: strings.Join(texts, ",")}},
	})
	return err
}
