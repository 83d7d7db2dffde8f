package csi

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strconv"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/mounts"
)

// contextPrefix begins the keys that the node adds to a volume's attributes.
const contextPrefix = "csi.storage.k8s.io/"

// publish has the driver give the volume to one pod.
func (m *Manager) publish(ctx context.Context, v *volume, j job) outcome {
	// A driver would bind the empty directory that a lost mount leaves.
	if j.driver.offer().stages && !v.stagedAs.persistsAt(v.stagingPath) {
		m.change(func() { v.staged = uncertain })
		return withoutEffect(fmt.Errorf("volume %q is no longer mounted at %s, and will be staged again", v.handle, v.stagingPath))
	}
	p := j.publication
	target := m.paths.target(p.location)
	wasMounted, _ := mounts.IsPoint(target)

	o := m.callPublish(ctx, v, j)
	if o.err != nil {
		if o.hadNoEffect && j.before == undone {
			o.hadNoEffect = isVacant(target) && m.removePublicationFiles(p.location) == nil
		}
		return o
	}
	found, err := m.checkPublished(v, j)
	if err != nil {
		return outcome{err: err}
	}
	m.change(func() {
		p.found = found
		p.survived = wasMounted
	})
	return outcome{}
}

func (m *Manager) callPublish(ctx context.Context, v *volume, j job) outcome {
	s, at := j.source, j.publication.location
	if err := j.driver.checkSource(s); err != nil {
		return withoutEffect(err)
	}
	request := &csiapi.NodePublishVolumeRequest{
		VolumeId:         v.handle,
		PublishContext:   v.publishContext,
		TargetPath:       m.paths.target(at),
		VolumeCapability: j.capability(),
		Readonly:         s.readOnly,
		VolumeContext:    j.driver.contextFor(s),
	}
	if j.driver.offer().stages && !s.inline {
		request.StagingTargetPath = v.stagingPath
	}
	confidential, err := m.addCredentials(ctx, request, j)
	if err != nil {
		return withoutEffect(err)
	}
	if err := m.writePublicationFiles(v, j); err != nil {
		return withoutEffect(err)
	}
	return j.driver.call(ctx, publish, confidential, func(ctx context.Context) error {
		_, err := j.driver.client.NodePublishVolume(ctx, request)
		return err
	})
}

// contextFor returns the volume's attributes, and what the driver wants to know of the pod.
func (d session) contextFor(s *source) map[string]string {
	attributes := map[string]string{}
	maps.Copy(attributes, s.attributes)
	if ptr.Deref(d.spec.PodInfoOnMount, false) {
		attributes[contextPrefix+"pod.name"] = s.pod.Name
		attributes[contextPrefix+"pod.namespace"] = s.pod.Namespace
		attributes[contextPrefix+"pod.uid"] = string(s.pod.UID)
		attributes[contextPrefix+"serviceAccount.name"] = s.pod.Spec.ServiceAccountName
		attributes[contextPrefix+"ephemeral"] = strconv.FormatBool(s.inline)
	}
	return attributes
}

// writePublicationFiles writes what tells the next agent that the call may have been made.
func (m *Manager) writePublicationFiles(v *volume, j job) error {
	s, at := j.source, j.publication.location
	if !at.block {
		r := record{Driver: v.driver, Handle: v.handle, Name: s.name, Node: m.nodeName, Attachment: m.attachmentName(v.volumeID), Label: j.label}
		r.Mode = string(s.lifecycleMode())
		return r.write(m.paths.record(at))
	}

	// The record is the volume's, so it stays until unstaging, even if the driver has no such step.
	m.change(func() {
		if v.staged == undone {
			v.staged = uncertain
		}
	})
	link, target := m.paths.inPod(at), m.paths.target(at)
	if err := errors.Join(m.writeStagingRecord(v, ""), makeDirs(filepath.Dir(target)), makeDirs(filepath.Dir(link))); err != nil {
		return err
	}
	if err := os.Symlink(target, link); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// checkPublished holds a driver to its word, and returns what the pod's path now has.
func (m *Manager) checkPublished(v *volume, j job) (presence, error) {
	at := j.publication.location
	target := m.paths.target(at)
	badAnswer := func(what string) error {
		return fmt.Errorf("%s of CSI driver %s succeeded, but %s %s; can its mounts reach the node?", publish, v.driver, target, what)
	}
	found, err := presenceAt(target)
	switch {
	case err != nil:
		return found, err
	case found == missing:
		return found, badAnswer("does not exist")
	case at.block:
		if err := mounts.HoldDevice(target, m.paths.heldDevice(at)); err != nil {
			return found, fmt.Errorf("after %s of CSI driver %s: %w", publish, v.driver, err)
		}
		return content, nil
	case j.source.inline:
		return found, nil // An empty directory may be all that is meant.
	case found == emptyDirectory:
		return found, badAnswer("is an empty directory with nothing mounted on it")
	case v.stagedAs == emptyDirectory && isSameFile(v.stagingPath, target) && isVacant(v.stagingPath):
		m.change(func() { v.staged = uncertain })
		return found, badAnswer("shows the empty staging directory, on which nothing is mounted")
	default:
		return found, nil
	}
}

func isSameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// unpublish succeeds only if the volume is certain to be gone from the pod's directory.
func (m *Manager) unpublish(ctx context.Context, v *volume, j job) error {
	at := j.publication.location
	target := m.paths.target(at)
	if at.block {
		if err := mounts.ReleaseDevice(m.paths.heldDevice(at)); err != nil {
			return err
		}
	}
	o := j.driver.call(ctx, unpublish, nil, func(ctx context.Context) error {
		_, err := j.driver.client.NodeUnpublishVolume(ctx, &csiapi.NodeUnpublishVolumeRequest{VolumeId: v.handle, TargetPath: target})
		return unlessGone(err, target)
	})
	if o.err != nil {
		return o.err
	}
	if err := checkUnmounted(target, unpublish, v.driver); err != nil {
		return err
	}
	return m.removePublicationFiles(at)
}

func (m *Manager) removePublicationFiles(at location) error {
	target := m.paths.target(at)
	if at.block {
		return removeEach(target, m.paths.inPod(at))
	}
	if err := removeEach(target); err != nil {
		return err
	}
	if err := removeRecord(m.paths.record(at)); err != nil {
		return err
	}
	return removeEach(filepath.Dir(target))
}
