package image

import (
	"slices"
	"time"

	configv1alpha1 "k8s.io/kubelet/config/v1alpha1"
)

type (
	pullCredentials    = configv1alpha1.ImagePullCredentials
	pullSecret         = configv1alpha1.ImagePullSecret
	pullServiceAccount = configv1alpha1.ImagePullServiceAccount
)

const (
	// maxMatchedSecrets is the length at which a list of Secrets stops growing by
	// those that only match one in it. It is the kubelet's.
	maxMatchedSecrets = 100
	// maxOwners is the length at which a list of Secrets or service accounts loses
	// its oldest, whose pods then pull again. Credentials that rotate by the hour
	// would otherwise fill it without end.
	maxOwners = 1000
)

// pullRecord says who has pulled one image. One without pulls says only that the
// image was pulled: its file is damaged, or the kubelet died during the pull.
type pullRecord struct {
	imageID string
	pulls   []recordedPull
	updated time.Time
	// lastPull is pullRecords.pullCount as of the latest pull that gave this image.
	lastPull uint64
}

// recordedPull has the credentials that have worked for one spelling of a
// repository. It has none if the outcome of the pull is unknown. Its lists are
// replaced, never changed, so a copy can be read without a lock.
type recordedPull struct {
	name        name
	credentials pullCredentials
}

// covers reports whether a pull that the record tells of may have put the image
// in the repository. The record may be nil.
func (r *pullRecord) covers(image localImage, repository string) bool {
	if r == nil {
		return false
	}
	if len(r.pulls) == 0 || repository == noRepository {
		return true
	}
	return slices.ContainsFunc(r.pulls, func(p recordedPull) bool {
		if p.name.repository == repository {
			return true
		}
		// The runtime has resolved a short name by rules of its own.
		return p.name.isShort() && !image.isIn(p.name.repository)
	})
}

// pullOf returns the entry for a name, adding one without credentials if need be.
func (r *pullRecord) pullOf(n name) *recordedPull {
	for i := range r.pulls {
		if r.pulls[i].name.untagged == n.untagged {
			return &r.pulls[i]
		}
	}
	r.pulls = append(r.pulls, recordedPull{name: n})
	return &r.pulls[len(r.pulls)-1]
}

// add notes an owner whose credentials have worked, and reports whether that is new.
func (p *recordedPull) add(o owner) bool {
	c := &p.credentials
	switch {
	case c.NodePodsAccessible:
		return false
	case o.isNode():
		*c = pullCredentials{NodePodsAccessible: true}
		return true
	case o.Secret != pullSecret{}:
		return addOwner(&c.KubernetesSecrets, o.Secret)
	default:
		return addOwner(&c.KubernetesServiceAccounts, o.ServiceAccount)
	}
}

func addOwner[T comparable](list *[]T, owner T) bool {
	if slices.Contains(*list, owner) {
		return false
	}
	excess := max(len(*list)+1-maxOwners, 0)
	*list = slices.Concat((*list)[excess:], []T{owner})
	return true
}
