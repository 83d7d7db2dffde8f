package csi

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/fsgroup"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/internal/redact"
)

const callTimeout = 2 * time.Minute

type capability = csiapi.NodeServiceCapability_RPC_Type

// session is a driver as it was at one moment.
type session struct {
	name string
	// absence says why it can't be called. If so, it has no client.
	absence      error
	client       csiapi.NodeClient
	capabilities []capability
	// spec is that of its CSIDriver. It is nil until those have been read, and has the
	// defaults if there is none.
	spec *storagev1.CSIDriverSpec

	observer nodekit.Observer
	// volume and migrated tell the observer what the calls are for, if that is one volume.
	volume   string
	migrated bool
}

func (d session) has(c capability) bool { return slices.Contains(d.capabilities, c) }

func (d session) offer() offer {
	o := offer{
		present:   d.absence == nil,
		described: d.spec != nil,
		stages:    d.has(csiapi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME),
		expands:   d.has(csiapi.NodeServiceCapability_RPC_EXPAND_VOLUME),
	}
	if o.described {
		o.attaches = ptr.Deref(d.spec.AttachRequired, true)
		o.republishes = ptr.Deref(d.spec.RequiresRepublish, false)
		o.labels = ptr.Deref(d.spec.SELinuxMount, false)
	}
	return o
}

// callError is a driver's answer, with nothing confidential in it.
type callError struct {
	driver  string
	call    step
	code    codes.Code
	message string
}

func (e *callError) Error() string {
	return fmt.Sprintf("%s of CSI driver %s: rpc error: code = %s desc = %s", e.call, e.driver, e.code, e.message)
}

// call makes a request. A driver may quote it in its error, so the confidential values are cut out.
func (d session) call(ctx context.Context, name step, confidential []string, request func(context.Context) error) outcome {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	op := nodekit.Operation{Kind: nodekit.OperationCSI, Name: string(name), Subject: d.volume, Provider: d.name, Migrated: d.migrated}
	ctx, end := observe.Begin(ctx, d.observer, op)
	err := request(ctx)
	if err == nil {
		end(nil)
		return outcome{}
	}
	answer := status.Convert(err)
	message := redact.Message(answer.Message(), confidential)
	end(status.Error(answer.Code(), message))
	return outcome{err: &callError{d.name, name, answer.Code(), message}, hadNoEffect: isFinal(answer.Code())}
}

// isFinal reports whether a code says that the call is over, and has failed. After any
// other, the driver may have done the work, or may yet.
func isFinal(code codes.Code) bool {
	switch code {
	case codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.ResourceExhausted, codes.Aborted:
		return false
	default:
		return true
	}
}

func codeOf(err error) codes.Code {
	if answer, ok := errors.AsType[*callError](err); ok {
		return answer.code
	}
	return codes.Unknown
}

func withoutEffect(err error) outcome { return outcome{err: err, hadNoEffect: true} }

// unlessGone drops the error of undoing a volume that has been deleted, if nothing of it is at the path.
func unlessGone(err error, path string) error {
	if status.Code(err) == codes.NotFound && isVacant(path) {
		return nil
	}
	return err
}

func (s *source) lifecycleMode() storagev1.VolumeLifecycleMode {
	if s.inline {
		return storagev1.VolumeLifecycleEphemeral
	}
	return storagev1.VolumeLifecyclePersistent
}

// checkSource returns an error if the driver can't mount a volume as a pod asks.
func (d session) checkSource(s *source) error {
	if s.labelErr != nil && d.offer().labels {
		return s.labelErr
	}
	return d.checkLifecycleMode(s)
}

// checkLifecycleMode keeps pods from reaching, by an inline volume, a driver that expects an
// administrator's attributes.
func (d session) checkLifecycleMode(s *source) error {
	supported := d.spec.VolumeLifecycleModes
	if len(supported) == 0 {
		supported = []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent}
	}
	if !slices.Contains(supported, s.lifecycleMode()) {
		return fmt.Errorf("volume mode %q not supported by driver %s: its CSIDriver's spec.volumeLifecycleModes are %q", s.lifecycleMode(), d.name, supported)
	}
	return nil
}

func (j job) capability() *csiapi.VolumeCapability {
	d, s := j.driver, j.source
	c := &csiapi.VolumeCapability{AccessMode: &csiapi.VolumeCapability_AccessMode{Mode: d.accessMode(s.accessModes[0])}}
	if s.isBlock() {
		c.AccessType = &csiapi.VolumeCapability_Block{Block: &csiapi.VolumeCapability_BlockVolume{}}
		return c
	}
	mount := &csiapi.VolumeCapability_MountVolume{FsType: s.fsType, MountFlags: slices.Clone(s.mountOptions)}
	if j.label != "" {
		mount.MountFlags = append(mount.MountFlags, "context="+strconv.Quote(j.label))
	}
	if group := fsgroup.Of(s.pod); group != fsgroup.None && d.has(csiapi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP) {
		mount.VolumeMountGroup = strconv.Itoa(group)
	}
	c.AccessType = &csiapi.VolumeCapability_Mount{Mount: mount}
	return c
}

func (d session) accessMode(mode v1.PersistentVolumeAccessMode) csiapi.VolumeCapability_AccessMode_Mode {
	switch {
	case mode == v1.ReadOnlyMany:
		return csiapi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	case mode == v1.ReadWriteMany:
		return csiapi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	case !d.has(csiapi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER):
		return csiapi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	case mode == v1.ReadWriteOncePod:
		return csiapi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	default:
		return csiapi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
	}
}

// leavesFSGroupToNode reports whether the node is to give the files to the pod's fsGroup.
func (d session) leavesFSGroupToNode(s *source) bool {
	if d.has(csiapi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP) {
		return false
	}
	switch ptr.Deref(d.spec.FSGroupPolicy, "") {
	case storagev1.FileFSGroupPolicy:
		return true
	case storagev1.NoneFSGroupPolicy:
		return false
	default:
		return s.fsType != "" && (s.exclusive || slices.Contains(s.accessModes, v1.ReadWriteOnce))
	}
}
