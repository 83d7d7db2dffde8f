package image

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	configv1alpha1 "k8s.io/kubelet/config/v1alpha1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// files lists a directory below the root.
func (r *rig) files(dir string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(r.opts.RootDir, dir)) // A missing one is empty.
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// plant writes the record or the intent for a subject.
func (r *rig) plant(dir, subject, content string) {
	dir = filepath.Join(r.opts.RootDir, dir)
	check.Must(r.t, os.MkdirAll(dir, 0o700))
	writeFile(r.t, dir, string(fileNameOf(subject)), content)
}

func (r *rig) savedRecord() (record configv1alpha1.ImagePulledRecord) {
	data, err := os.ReadFile(r.records.files.path(recordsDir, fileNameOf(webID)))
	check.Must(r.t, err)
	check.Must(r.t, json.Unmarshal(data, &record))
	return record
}

func (r *rig) removeWeb() {
	_, err := r.client.ImageService().RemoveImage(r.ctx, &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: webID}})
	check.Must(r.t, err)
}

func TestNewWritesNothing(t *testing.T) {
	r := newRig(t, privateOptions(t))
	equal(t, "files", r.files("."), nil)
}

func TestPreloadedImagesOfVersion1Open(t *testing.T) {
	preloaded, err := recordFiles{rootDir: "testdata/state/v1"}.readPreloaded(logr.Discard())
	check.Must(t, err)
	equal(t, "preloaded", preloaded, map[string][]string{"sha256:web": {"registry.test/team/web"}})
}

func TestImageIsPrivateFromTheMomentItArrives(t *testing.T) {
	options := privateOptions(t)
	withPrivateRig(t, options, func(t *testing.T, r *rig) {
		slow := r.slowFirstPull()
		result := r.begin(r.ctx, newPod("puller", "alice"), web)
		for _, when := range []string{"before the pull returns", "after a kill at that moment"} {
			for _, image := range []string{web, webRepository + webDigest, webID} {
				r.expectUsers(when, image)
			}
			r.restart(options)
		}
		close(slow)
		check.Must(t, <-result)
	})
}

func TestPullThatTheRuntimeFinishesAlone(t *testing.T) {
	for name, arrive := range map[string]func(*rig){
		"tagged":     func(r *rig) { r.nameWeb(web, webRepository+webDigest) },
		"tag moved":  func(r *rig) { r.nameWeb(webRepository + webDigest) },
		"by ID only": func(r *rig) { r.nameWeb() },
	} {
		options := privateOptions(t)
		withRig(t, options, func(t *testing.T, r *rig) {
			r.addImage("loaded", 1)
			pulls := r.gatePulls()
			ctx, cancel := context.WithCancel(r.ctx)
			result := r.begin(ctx, newPod("puller", "alice"), web)
			cancel()
			<-result

			// The runtime is frozen for a while, and finishes the pull soon after.
			r.restart(options)
			thaw := critest.Before(r.runtime, func(context.Context, *runtimeapi.StreamImagesRequest) error { return errors.New("frozen") })
			r.run()
			time.Sleep(time.Minute + time.Second)
			thaw()
			time.Sleep(settleTime)
			arrive(r)
			r.expectUsers(name+", at once", webID)

			time.Sleep(2 * settleTime)
			equal(t, "intents", r.files(intentsDir), nil)
			r.restart(options)
			r.expectUsers(name+", later", webID)
			r.expectUsers(name+", later", tagOf("loaded"), "anyone")

			close(pulls)
			r.nameWeb(web)
			r.mustPull(web, "alice")
			r.expectUsers(name+", after another pull", webID, "alice")
		})
	}
}

func TestPullThatFailsAfterItsImageArrived(t *testing.T) {
	for _, code := range []codes.Code{codes.Unknown, codes.Unavailable, codes.Canceled} {
		options := privateOptions(t)
		withPrivateRig(t, options, func(t *testing.T, r *rig) {
			critest.After(r.runtime, func(context.Context, *runtimeapi.PullImageRequest) error { return status.Error(code, "too late") })
			contains(t, r.pull(newPod("puller", "alice"), web), "too late")
			r.expectUsers("after "+code.String(), web)
			r.restart(options)
			r.expectUsers("after "+code.String()+" and a restart", web)
		})
	}
}

func TestImageLoadedBecausePullsFail(t *testing.T) {
	withRig(t, privateOptions(t), func(t *testing.T, r *rig) {
		critest.Before(r.runtime, func(context.Context, *runtimeapi.PullImageRequest) error {
			r.nameWeb(web)
			return status.Error(codes.DeadlineExceeded, "dial tcp: i/o timeout")
		})
		contains(t, r.pull(newPod("puller", "alice"), web), "i/o timeout")
		r.expectUsers("once it is loaded", web, "anyone")
		equal(t, "intents", r.files(intentsDir), nil)
	})
}

func TestDamagedRecord(t *testing.T) {
	open := `{"kind": "ImagePulledRecord", "apiVersion": "kubelet.config.k8s.io/v1beta1", "imageRef": "` + webID +
		`", "credentialMapping": {"` + webRepository + `": {"nodePodsAccessible": true}}}`
	for damage, content := range map[string]string{
		"empty":             "",
		"null":              "null",
		"cut short":         open[:len(open)-1],
		"of another kind":   strings.Replace(open, "ImagePulledRecord", "Pod", 1),
		"of a later kind":   strings.Replace(open, "v1beta1", "v9", 1),
		"of another image":  strings.Replace(open, "111", "333", 1),
		"with a broken key": strings.Replace(open, "team", "Team", 1),
	} {
		options := privateOptions(t)
		withPrivateRig(t, options, func(t *testing.T, r *rig) {
			const other = "registry.test/team/other:1"
			r.nameWeb(web, other)
			r.addImage("loaded", 1)
			r.plant(recordsDir, webID, content)
			for range 2 {
				r.expectUsers("with a record that is "+damage, web)
				r.expectUsers("beside a record that is "+damage, tagOf("loaded"), "anyone")
				r.restart(options)
			}
			contains(t, r.said(), string(fileNameOf(webID)))

			r.mustPull(web, "alice")
			r.restart(options)
			r.expectUsers("after a pull", web, "alice")
			r.expectUsers("after a pull of its other name", other)
		})
	}
}

func TestDamagedIntent(t *testing.T) {
	for _, written := range []string{"web", "library/web:latest", "docker.io/library/web", "web" + webDigest, "web:latest" + webDigest} {
		withRig(t, privateOptions(t), func(t *testing.T, r *rig) {
			r.nameWeb("docker.io/library/web:latest", "docker.io/library/web"+webDigest)
			r.addImage("loaded", 1)
			r.plant(intentsDir, written, "{")
			r.run()
			time.Sleep(2 * settleTime)
			equal(t, "intents", r.files(intentsDir), nil)
			r.expectUsers("after a damaged intent for "+written, "web")
			r.expectUsers("after a damaged intent for "+written, tagOf("loaded"), "anyone")
		})
	}
}

func TestFilesThatCannotBeWritten(t *testing.T) {
	options := privateOptions(t)
	withPrivateRig(t, options, func(t *testing.T, r *rig) {
		r.run()
		block := func(dir string) (mend func()) {
			path := filepath.Join(options.RootDir, dir)
			check.Must(t, os.MkdirAll(filepath.Dir(path), 0o700))
			check.Must(t, os.WriteFile(path, nil, 0o600))
			return func() { check.Must(t, os.Remove(path)) }
		}
		mend := block(intentsDir)
		contains(t, r.pull(newPod("first", "alice"), web), intentsDir)
		equal(t, "pulls without an intent", r.takeUsers(), nil)
		mend()

		mend = block(recordsDir)
		r.mustPull(web, "alice")
		synctest.Wait()
		r.expectUsers("while its record is unsaved", web, "alice")
		equal(t, "intents while the record is unsaved", len(r.files(intentsDir)), 1)
		mend()
		time.Sleep(2 * settleTime)
		equal(t, "intents after that", r.files(intentsDir), nil)
		r.restart(options)
		r.expectUsers("once its record is saved", web, "alice")
	})
}

func TestRecordsThatCannotBeListed(t *testing.T) {
	options := privateOptions(t)
	withPrivateRig(t, options, func(t *testing.T, r *rig) {
		r.nameWeb(web)
		path := writeFile(t, options.RootDir, "image_manager", "")
		r.expectUsers("while the records are unknown", web)
		contains(t, r.said(), path)
		check.Must(t, os.Remove(path))
		r.expectUsers("once they are known", web, "anyone")
	})
}

func TestCollectionPrunesRecords(t *testing.T) {
	withPrivateRig(t, privateOptions(t), func(t *testing.T, r *rig) {
		reclaim := func() {
			_, err := r.ReclaimUnused(r.ctx)
			check.Must(t, err)
		}
		r.plant(recordsDir, "sha256:gone", "damaged")
		pod := newPod("puller", "alice")
		check.Must(t, r.pull(pod, web))
		reclaim()
		equal(t, "records while the image is in use", r.files(recordsDir), []string{string(fileNameOf(webID))})

		equal(t, "the pod's last restart", r.admits(pod, web), true)
		reclaim()
		equal(t, "records after that", r.files(recordsDir), nil)
		r.nameWeb(web)
		r.expectUsers("once it is loaded", web, "anyone")
	})
}

func TestPruningSparesAnImageThatArrivesMeanwhile(t *testing.T) {
	withRig(t, privateOptions(t), func(t *testing.T, r *rig) {
		r.mustPull(tagOf("other"))
		pulls := r.gatePulls()
		result := r.begin(r.ctx, newPod("puller", "alice"), web)

		// The list is made before the pull brings the image, and taken in after it is recorded.
		lists := make(gate)
		critest.After(r.runtime, func(ctx context.Context, _ *runtimeapi.StreamImagesRequest) error { return lists.pass(ctx) })
		pruned := make(chan error)
		go func() { pruned <- r.records.prune(r.ctx) }()
		synctest.Wait()
		close(pulls)
		check.Must(t, <-result)
		close(lists)
		check.Must(t, <-pruned)
		r.expectUsers("after the pruning", web, "alice")
	})
}

func TestImageThatIsPulledAnewInheritsNothing(t *testing.T) {
	for past, arrive := range map[string]func(*rig){
		"preloaded": func(r *rig) {
			r.nameWeb(web)
			r.mustPull(web, "alice")
		},
		"public": func(r *rig) {
			options := r.opts
			options.DockerConfigFiles = []string{writeFile(r.t, r.t.TempDir(), "config.json", login("alice"))}
			r.restart(options)
			r.mustPull(web)
		},
	} {
		options := privateOptions(t)
		withPrivateRig(t, options, func(t *testing.T, r *rig) {
			arrive(r)
			r.restart(options)
			r.expectUsers("while it is "+past, web, "anyone")
			r.removeWeb()
			_, err := r.configure(r.ctx, newPod("puller", "alice"), web, v1.PullIfNotPresent)
			check.Must(t, err)
			r.restart(options)
			r.expectUsers("that was once "+past, web, "alice")
		})
	}
}
