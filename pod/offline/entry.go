package offline

import (
	"crypto/sha256"
	"encoding/json"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// Annotation keeps a pod off the disk if it has any value but "true". It may be added at any time.
const Annotation = "nodekit.offline-recovery"

// shutdownReason is the kubelet's, for a pod that it stops because the machine goes down.
const shutdownReason = "Terminated"

// ComesBack reports whether a pod stays in the cache when the node fails it for that reason.
// It does if an orderly shutdown has stopped a pod that always restarts, until the API server
// shows that end: without that server, no controller replaces it. Give the function to package
// pod/lifecycle, as its Options.ComesBack.
func ComesBack(pod *v1.Pod, reason string) bool {
	if nodekit.IsMirrored(pod) || optsOut(pod) {
		return false
	}
	return reason == shutdownReason && pod.Spec.RestartPolicy == v1.RestartPolicyAlways
}

func optsOut(pod *v1.Pod) bool {
	value, isSet := pod.Annotations[Annotation]
	return isSet && value != "true"
}

// entry is all that the cache knows of one pod. It lasts as long as the pod is in the store or
// has a file. A pod that opts out has one too, since it may opt in again.
type entry struct {
	uid types.UID
	// writing is held while the file is changed, and guards the three fields that follow. The
	// cache's lock guards the rest.
	writing background.Mutex
	// onDisk means that there may be files to remove.
	onDisk bool
	// written is the hash of the record in the file.
	written [sha256.Size]byte
	// hasDirectory means that the pod's own directory has been seen, and outlasts a power cut.
	hasDirectory bool

	// snapshot is nil while the store lacks the pod.
	snapshot *nodekit.PodSnapshot
	// pod is the API server's last copy. It is nil if all that there is of it is a damaged file.
	pod *v1.Pod
	// status is what must be kept of the node's own. It is nil until the pod is admitted.
	status *v1.PodStatus
	// ended means that the pod will never run again.
	ended bool
	// recallable means that an earlier agent saved the pod, at savedAt.
	recallable bool
	savedAt    time.Time

	needs needs
	// objects has those of the needs that have been read. One that does not exist is nil.
	objects      map[ref]json.RawMessage
	tokens       map[tokenKey]savedToken
	certificates map[string]savedCertificate
	// renewed has the tokens that the API server has issued to this agent. Their client has
	// the newest, so the saved one, which may be months older, must not replace it.
	renewed map[tokenKey]bool
	// images are those that its containers have been started with, as the spec names them.
	images sets.Set[string]
}

// observe takes in the pod's newest snapshot, which is nil once it has been forgotten.
func (e *entry) observe(s *nodekit.PodSnapshot) (podChanged bool) {
	isFirst := e.snapshot == nil
	e.snapshot = s
	if s == nil {
		e.ended = true
		return false
	}
	e.ended = hasEnded(s)
	if s.Status != nil && !podstatus.Terminal(s.Status) {
		e.status = essenceOfStatus(s.Status)
	}
	if s.APICopy == nil || s.APICopy == e.pod {
		return false
	}
	e.pod = s.APICopy
	if isFirst {
		e.inheritImages()
	}
	return true
}

func hasEnded(s *nodekit.PodSnapshot) bool {
	if s.Removed || s.Pod.DeletionTimestamp != nil || podstatus.Terminal(&s.Pod.Status) {
		return true
	}
	return podstatus.Terminal(s.Status) && !ComesBack(s.Pod, s.Status.Reason)
}

// isUnwanted reports whether the pod must have no file.
func (e *entry) isUnwanted() bool { return e.ended || e.pod != nil && optsOut(e.pod) }

// isRecalled reports whether the pod runs on the cache's word alone.
func (e *entry) isRecalled() bool { return e.snapshot != nil && e.snapshot.Recalled() }

// inheritImages notes the images of the containers that an earlier agent started.
func (e *entry) inheritImages() {
	for status := range podstatus.Containers(&e.pod.Status) {
		if c, ok := podspec.Find(e.pod, status.Name); ok && status.ContainerID != "" && status.State.Waiting == nil {
			e.addImagesOf(c.Container)
		}
	}
}

// addImagesOf notes a container's image, and those of its volumes.
func (e *entry) addImagesOf(c *v1.Container) {
	if e.images == nil {
		e.images = sets.New[string]()
	}
	e.images.Insert(c.Image)
	for _, mount := range c.VolumeMounts {
		for i := range e.pod.Spec.Volumes {
			if volume := &e.pod.Spec.Volumes[i]; volume.Name == mount.Name && volume.Image != nil {
				e.images.Insert(volume.Image.Reference)
			}
		}
	}
}

// put sets a key in a map that may be nil.
func put[K comparable, V any](m *map[K]V, key K, value V) {
	if *m == nil {
		*m = map[K]V{}
	}
	(*m)[key] = value
}
