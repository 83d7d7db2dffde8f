package criruntime

import (
	"cmp"
	_ "crypto/sha256" // A digest is valid only if its algorithm is linked in.
	_ "crypto/sha512"
	"strings"

	"github.com/distribution/reference"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
)

// imageAnnotation holds the image that a container's spec named when the container
// was made. CRI has a field for that, UserSpecifiedImage, but containerd 1.6 drops it.
const imageAnnotation = "nodekit.image"

// imageName returns the name of an instance's image for the pod's status. The
// runtime's own answer will not do: it is the first of the image's tags, whichever
// one was asked for.
//
// instance.Image is the UserSpecifiedImage from the list of containers, if any. It
// is the only record for a container that a kubelet made.
func imageName(instance *nodekit.ContainerState, status *runtimeapi.ContainerStatus) string {
	reported := status.GetImage().GetImage()
	recorded := status.Annotations[imageAnnotation]
	requested := cmp.Or(recorded, instance.Image)
	normalized, ok := normalizeImageName(requested)
	if !ok {
		return reported
	}
	if same, _ := normalizeImageName(reported); same == normalized {
		return reported
	}
	// containerd looks for a short name on Docker Hub. Others may search several registries.
	if instance.ID.Runtime != "containerd" && completesShortName(reported, requested) {
		return reported
	}
	// An image that was pulled by digest has no tag, so a kubelet shows its ID. That is
	// not wrong, and an adopted container's status stays as it is.
	if recorded == "" && strings.Contains(requested, "@") && strings.HasPrefix(reported, "sha256:") {
		return reported
	}
	return normalized
}

// normalizeImageName turns busybox into docker.io/library/busybox:latest.
func normalizeImageName(name string) (normalized string, ok bool) {
	parsed, err := reference.ParseAnyReference(name)
	if err != nil {
		return "", false
	}
	if named, isName := parsed.(reference.Named); isName {
		parsed = reference.TagNameOnly(named)
	}
	return parsed.String(), true
}

// completesShortName reports whether full is short with a registry in front, and
// with the tag "latest" if short has none.
func completesShortName(full, short string) bool {
	return strings.HasSuffix(full, "/"+short) || strings.HasSuffix(full, "/"+short+":latest")
}
