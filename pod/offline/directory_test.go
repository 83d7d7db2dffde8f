package offline

import (
	"encoding/base64"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/internal/statefile"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var update = flag.Bool("update", false, "write the samples of the present format")

const (
	sampleKey  = "c2FtcGxlIGtleSBvZiB0aGlydHktdHdvIGJ5dGVzISE="
	anotherKey = "0123456789abcdef0123456789abcdef"
)

func readKey(t testing.TB, content string) (Cipher, error) {
	path := filepath.Join(t.TempDir(), "key")
	check.Must(t, os.WriteFile(path, []byte(content), 0o600))
	return ReadKeyFile(path)
}

func (r *rig) useKey(content string) {
	var err error
	r.opts.Cipher, err = readKey(r, content)
	check.Must(r, err)
}

func TestFormat(t *testing.T) {
	for sample, key := range map[string]string{"testdata/v1": "", "testdata/v1-sealed": sampleKey} {
		withRig(t, func(r *rig) {
			if key != "" {
				r.useKey(key)
			}
			pod := podWithClaim("till")
			r.setVolume(v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: "share"}})
			r.set(nodeName, &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName}, Spec: v1.NodeSpec{PodCIDRs: []string{"10.1.0.0/24"}}})
			r.runOnline(pod)
			r.listServices()
			r.certificates(pod, "sample")
			check.Must(r, r.readVolume())
			_, err := r.client.Nodes().Get(r.Context(), nodeName, metav1.GetOptions{})
			check.Must(r, err)
			r.stop()

			info, err := os.Stat(r.path("till.json"))
			check.Must(r, err)
			check.Equal(r, "the mode", info.Mode().Perm(), 0o600)
			written, samplePath := r.files()["till.json"], filepath.Join(pathBelow(sample), "till.json")
			if *update {
				check.Must(r, statefile.Write(samplePath, []byte(written)))
			}
			saved, err := os.ReadFile(samplePath)
			check.Must(r, err)
			if key == "" {
				check.Equal(r, "the file", written, string(saved))
			}

			check.Must(r, os.WriteFile(r.path("till.json"), saved, 0o600))
			check.Equal(r, "the recalled pods", r.rebootOffline(), []string{"till"})
			r.startPod(pod)
			check.Must(r, r.readVolume())
			check.Equal(r, "certificates", r.certificates(pod, ""), "sample anchors, sample key, sample chain")
		})
	}
}

func TestDamageCostsOnlyItsOwnPod(t *testing.T) {
	damages := map[string]func(own, others string) string{
		"empty":     func(string, string) string { return "" },
		"cut short": func(own, _ string) string { return own[:len(own)/2] },
		"zeroed":    func(own, _ string) string { return strings.Repeat("\x00", len(own)) },
		"null":      func(string, string) string { return `{"version": 1, "state": null}` },
		"another's": func(_, others string) string { return others },
		"one letter": func(own, _ string) string {
			i := len(own)/2 + strings.IndexAny(own[len(own)/2:], "bcd")
			return own[:i] + "e" + own[i+1:]
		},
	}
	for name, damage := range damages {
		for _, key := range []string{"", sampleKey} {
			t.Run(name, func(t *testing.T) {
				withRig(t, func(r *rig) {
					if key != "" {
						r.useKey(key)
					}
					whole := newPod("whole")
					r.runOnline(newPod("damaged"), whole)
					r.stop()
					files := r.files()
					check.Must(r, os.WriteFile(r.path("damaged.json"), []byte(damage(files["damaged.json"], files["whole.json"])), 0o600))
					check.Must(r, os.WriteFile(r.path(".unfinished.json.new"), []byte(password), 0o600))
					check.Equal(r, "the recalled pods", r.rebootOffline(), []string{"whole"})
					r.startPod(whole)
					r.sync(whole)
					check.Equal(r, "files", slices.Sorted(maps.Keys(r.files())), []string{"whole.json"})
				})
			})
		}
	}
}

func TestDamagedFileLeavesNoCopyOfItsSecrets(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runOnline(newPod("till"))
		r.stop()
		damaged := map[string]string{"till.json": r.files()["till.json"][1:]}
		check.Must(r, os.WriteFile(r.path("till.json"), []byte(damaged["till.json"]), 0o600))
		check.Must(r, r.cache.CheckStart(r.Context()))
		check.Equal(r, "files after a check", r.files(), damaged)
		r.runOnline(newPod("till"))
		check.Equal(r, "files", slices.Sorted(maps.Keys(r.files())), []string{"till.json"})
	})
}

func TestOddUIDsLeaveNothingBehind(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runOnline(newPod(".hidden"), newPod("a.json.b"), newPod("../escaped"))
		check.Equal(r, "the recalled pods", r.rebootOffline(), []string{".hidden", "a.json.b"})
		r.sync()
		check.Equal(r, "files", r.files(), map[string]string{})
		check.Equal(r, "a file is outside", exists(r.path("../escaped.json")), false)
	})
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func TestWrongKeyLosesNothing(t *testing.T) {
	withRig(t, func(r *rig) {
		r.useKey(sampleKey)
		r.runOnline(newPod("till"))
		r.stop()
		before := r.files()
		for _, clear := range []string{"EUR", base64.StdEncoding.EncodeToString([]byte(password))} {
			check.Equal(r, "the file shows "+clear, strings.Contains(before["till.json"], clear), false)
		}
		expectRefusal := func(why string) {
			r.Helper()
			err := r.tryStart()
			if err == nil {
				r.Fatal("the cache was loaded")
			}
			check.Contains(r, "the error", err.Error(), r.path("till.json")+": "+why)
			check.Equal(r, "what a check says", fmt.Sprint(r.cache.CheckStart(r.Context())), err.Error())
			check.Equal(r, "files", r.files(), before)
		}
		r.useKey(anotherKey)
		expectRefusal("it can't be decrypted with this key")
		r.opts.Cipher = nil
		expectRefusal("it is encrypted, and there is no key")
		r.useKey(sampleKey)
		check.Equal(r, "the recalled pods", r.rebootOffline(), []string{"till"})

		r.stop()
		before["till.json"] = strings.Replace(before["till.json"], `"version":1`, `"version":2`, 1)
		check.Must(r, os.WriteFile(r.path("till.json"), []byte(before["till.json"]), 0o600))
		expectRefusal("format version 2 was written by a later release")
	})
}

func TestKeyIsAddedLater(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runOnline(newPod("till"))
		before := r.files()
		r.useKey(sampleKey)
		check.Equal(r, "pods recalled from plain files", r.rebootOffline(), nil)
		check.Equal(r, "files", r.files(), before)
		r.runOnline(newPod("till"))
		check.Equal(r, "the file is plain", strings.Contains(r.files()["till.json"], "EUR"), false)
		check.Equal(r, "the recalled pods", r.rebootOffline(), []string{"till"})
	})
}

func TestAnotherNodesPodsAreNotRecalled(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := newPod("till")
		pod.Spec.NodeName = "the-original"
		r.runOnline(pod)
		check.Equal(r, "the recalled pods", r.rebootOffline(), nil)
	})
}

func TestKeyFileAsPeopleSaveIt(t *testing.T) {
	clean, err := readKey(t, sampleKey)
	check.Must(t, err)
	sealed, err := clean.Seal([]byte(password))
	check.Must(t, err)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sampleKey + "\r\n")
	check.Must(t, err)
	for _, content := range []string{sampleKey + "\n", "\ufeff" + sampleKey + "\r\n", sampleKey[:20] + "\n" + sampleKey[20:] + " \n\n", utf16} {
		cipher, err := readKey(t, content)
		check.Must(t, err)
		if opened, err := cipher.Open(sealed); err != nil || string(opened) != password {
			t.Errorf("%q opens it as %q: %v", content, opened, err)
		}
	}

	// Of a binary key, a byte that looks like a line break counts too.
	_, err = readKey(t, strings.Repeat("\x9c", keySize-1)+"\n")
	check.Must(t, err)
	for content, complaint := range map[string]string{
		"":                                    "too short",
		"hunter2" + strings.Repeat("\n", 40):  "too short",
		strings.Repeat("a", maxKeyFileSize+1): "too long",
	} {
		if _, err := readKey(t, content); err == nil || !strings.Contains(err.Error(), complaint) {
			t.Errorf("%.20q gives %v", content, err)
		}
	}
}
