package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const webRepository = "registry.test/team/web"

var (
	webID     = "sha256:" + strings.Repeat("1", 64)
	webDigest = "@sha256:" + strings.Repeat("2", 64)
)

// privateOptions has the Secret "alice", with a login that works, its "copy", and "bob".
func privateOptions(t *testing.T) Options {
	return Options{RootDir: t.TempDir(), Secrets: secrets{"alice": login("alice"), "copy": login("alice"), "bob": login("bob")}}
}

// withPrivateRig runs a test in which every name is pulled as the image webID, and
// all but those in registry.test/public need alice's login.
func withPrivateRig(t *testing.T, options Options, test func(*testing.T, *rig)) {
	withRig(t, options, func(t *testing.T, r *rig) {
		critest.Before(r.runtime, func(_ context.Context, request *runtimeapi.PullImageRequest) error {
			n, err := parseName(request.GetImage().GetImage())
			check.Must(t, err)
			if request.GetAuth().GetUsername() != "alice" && !strings.HasPrefix(n.full, "registry.test/public/") {
				return errors.New("401 Unauthorized")
			}
			r.nameWeb(n.full, n.repository+webDigest)
			return nil
		})
		test(t, r)
	})
}

// nameWeb puts the image webID on the node if need be, and gives it more names.
func (r *rig) nameWeb(names ...string) {
	found, err := r.lookUp(r.ctx, &request{}, webID)
	check.Must(r.t, err)
	image := &runtimeapi.Image{Id: webID, RepoTags: found.GetRepoTags(), RepoDigests: found.GetRepoDigests()}
	for _, n := range names {
		if strings.Contains(n, "@") {
			image.RepoDigests = append(image.RepoDigests, n)
		} else {
			image.RepoTags = append(image.RepoTags, n)
		}
	}
	r.runtime.AddImage(image)
}

// mustPull pulls for a pod that then goes.
func (r *rig) mustPull(image string, secrets ...string) {
	r.t.Helper()
	pod := newPod("puller", secrets...)
	check.Must(r.t, r.pull(pod, image))
	check.Must(r.t, r.CleanUpPod(r.ctx, nodekit.EndArgs{UID: pod.UID}))
	r.takePulls()
}

// admits reports whether a pod gets an image without a pull, and then removes the pod.
func (r *rig) admits(pod *v1.Pod, image string) bool {
	r.t.Helper()
	_, err := r.configure(r.ctx, pod, image, v1.PullNever)
	if err != nil {
		equal(r.t, "reason for "+image, waitOf(r.t, err).Reason, "ErrImageNeverPull")
	}
	check.Must(r.t, r.CleanUpPod(r.ctx, nodekit.EndArgs{UID: pod.UID}))
	return err == nil
}

// expectUsers checks who may use an image, of "anyone" and the pods with one Secret.
func (r *rig) expectUsers(what, image string, want ...string) {
	r.t.Helper()
	got := []string{"anyone"}
	if !r.admits(newPod("plain"), image) {
		got = nil
		for _, secret := range []string{"alice", "bob"} {
			if r.admits(newPod("with-secret", secret), image) {
				got = append(got, secret)
			}
		}
	}
	equal(r.t, fmt.Sprintf("users of %s %s", image, what), got, want)
}

func TestPrivateImageUnderEveryName(t *testing.T) {
	options := privateOptions(t)
	options.Secrets = secrets{
		"alice": strings.ReplaceAll(login("alice"), "registry.test", "docker.io"),
		"bob":   strings.ReplaceAll(login("bob"), "registry.test", "docker.io"),
	}
	withPrivateRig(t, options, func(_ *testing.T, r *rig) {
		r.mustPull("web", "alice")
		r.nameWeb("docker.io/library/web:2")
		for _, when := range []string{"at first", "after a restart"} {
			for _, image := range []string{
				"web", "web:latest", "web:2", "library/web", "docker.io/web", "docker.io/library/web:latest", "index.docker.io/library/web",
				"web" + webDigest, "web:other" + webDigest, webID,
			} {
				r.expectUsers(when, image, "alice")
			}
			r.restart(options)
		}
	})
}

func TestPodWithoutAccessMustPull(t *testing.T) {
	withPrivateRig(t, privateOptions(t), func(t *testing.T, r *rig) {
		r.mustPull(web, "alice")
		_, err := r.configure(r.ctx, newPod("container", "bob"), web, v1.PullIfNotPresent)
		equal(t, "reason for a container", waitOf(t, err).Reason, "ErrImagePull")
		_, err = r.EnsureImage(r.ctx, newPod("volume"), v1.ImageVolumeSource{Reference: web, PullPolicy: v1.PullIfNotPresent}, nil)
		equal(t, "reason for a volume", waitOf(t, err).Reason, "ErrImagePull")
		equal(t, "pulls", r.takeUsers(), []string{"bob", ""})
		r.expectUsers("after failed pulls", web, "alice")

		_, err = r.ReclaimUnused(r.ctx)
		check.Must(t, err)
		equal(t, "images that those pods hold", r.images(), nil)
	})
}

func TestEntitledPodCostsOneCallAndNoWrite(t *testing.T) {
	options := privateOptions(t)
	withPrivateRig(t, options, func(t *testing.T, r *rig) {
		r.mustPull(web, "alice")
		r.failPulls("the registry is down")
		check.Must(t, os.RemoveAll(options.RootDir))
		before := r.runtime.Calls()
		for _, secret := range []string{"alice", "copy"} {
			_, err := r.configure(r.ctx, newPod(secret, "missing", "bob", secret), web, v1.PullIfNotPresent)
			check.Must(t, err)
		}
		equal(t, "calls for two pods", r.runtime.Calls()-before, 2)
		if _, err := os.Stat(options.RootDir); err == nil {
			t.Error("the root directory was written to")
		}
	})
}

func TestCredentialsOfTheNodeOpenAnImageToAll(t *testing.T) {
	options := privateOptions(t)
	options.Verification = AlwaysVerify
	options.DockerConfigFiles = []string{writeFile(t, t.TempDir(), "config.json", login("alice"))}
	withPrivateRig(t, options, func(t *testing.T, r *rig) {
		r.mustPull(web, "alice")
		r.expectUsers("after a pull with a Secret", web, "alice")
		r.mustPull(web)
		r.mustPull(web, "alice")
		r.expectUsers("after a pull by the node", web, "anyone")
		r.expectUsers("after a pull by the node", webID, "anyone")
		equal(t, "record", r.savedRecord().CredentialMapping, map[string]pullCredentials{webRepository: {NodePodsAccessible: true}})
	})
}

func TestSandboxImageIsOpenToAll(t *testing.T) {
	withPrivateRig(t, Options{SandboxImage: "registry.test/public/pause:1", Verification: AlwaysVerify}, func(_ *testing.T, r *rig) {
		r.run()
		r.expectUsers("once it is pulled ahead", "registry.test/public/pause:1", "anyone")
	})
}

func TestAccessToOneRepositoryGivesNoneToAnother(t *testing.T) {
	withPrivateRig(t, privateOptions(t), func(_ *testing.T, r *rig) {
		r.mustPull(web, "alice")
		r.mustPull("registry.test/public/web:1")
		r.expectUsers("beside a public copy", web, "alice")
		r.expectUsers("beside a private copy", "registry.test/public/web:1", "anyone")
	})
}

func TestVerificationPolicies(t *testing.T) {
	for _, test := range []struct {
		policy            VerificationPolicy
		allowlist         []string
		pulled, preloaded string
	}{
		{"", nil, "alice", "anyone"},
		{NeverVerify, nil, "anyone", "anyone"},
		{NeverVerifyPreloadedImages, nil, "alice", "anyone"},
		{AlwaysVerify, nil, "alice", ""},
		{NeverVerifyAllowlistedImages, nil, "alice", ""},
		{NeverVerifyAllowlistedImages, []string{"registry.test/loaded"}, "alice", "anyone"},
		{NeverVerifyAllowlistedImages, []string{"registry.test/*"}, "alice", "anyone"},
		{NeverVerifyAllowlistedImages, []string{"registry.test/load", "registry.test/loaded/*", "registry.te/*", "docker.io/*"}, "alice", ""},
	} {
		options := privateOptions(t)
		options.Verification, options.VerificationAllowlist = test.policy, test.allowlist
		withPrivateRig(t, options, func(_ *testing.T, r *rig) {
			r.addImage("loaded", 1)
			r.mustPull(web, "alice")
			under := fmt.Sprint("under ", test.policy, test.allowlist)
			r.expectUsers(under, web, test.pulled)
			r.expectUsers(under, tagOf("loaded"), strings.Fields(test.preloaded)...)
			r.expectUsers(under, "sha256:loaded", strings.Fields(test.preloaded)...)
		})
	}
}

func TestAllowlistTakesAnySpelling(t *testing.T) {
	for pattern, repository := range map[string]string{
		"web": "docker.io/library/web", "library/*": "docker.io/library/web", "docker.io/*": "docker.io/team/web",
		"team/*": "docker.io/team/web", "localhost:5000/*": "localhost:5000/team/web",
	} {
		list, err := parseVerification(NeverVerifyAllowlistedImages, []string{pattern})
		check.Must(t, err)
		equal(t, pattern+" has its own and another", []bool{list.has(repository), list.has("other.test/team/web")}, []bool{true, false})
	}
}

func TestPreloadedImageOutlastsPullsOfItsContent(t *testing.T) {
	for _, pulled := range []string{web, webRepository + ":2", webRepository + webDigest, "registry.test/team/other:1", "registry.test/public/web:1"} {
		options := privateOptions(t)
		withPrivateRig(t, options, func(t *testing.T, r *rig) {
			r.nameWeb(web)
			pulls := r.gatePulls()
			result := make(chan error)
			go func() { result <- r.pull(newPod("slow", "bob", "alice"), pulled) }()
			synctest.Wait()
			r.expectUsers("during a pull of "+pulled, web, "anyone")
			r.restart(options)
			r.expectUsers("after a kill during a pull of "+pulled, web, "anyone")
			close(pulls)
			check.Must(t, <-result)
			r.restart(options)
			r.expectUsers("after a pull of "+pulled, web, "anyone")
		})
	}
}

func TestImageLoadedUnderAnotherNameIsPreloaded(t *testing.T) {
	withPrivateRig(t, privateOptions(t), func(_ *testing.T, r *rig) {
		r.mustPull(web, "alice")
		r.nameWeb("local.test/web:1")
		r.expectUsers("once it is loaded", "local.test/web:1", "anyone")
		r.expectUsers("beside a loaded copy", web, "alice")
	})
}

func TestShortNameThatTheRuntimeResolvesElsewhere(t *testing.T) {
	options := privateOptions(t)
	options.Secrets = secrets{"alice": strings.ReplaceAll(login("alice"), "registry.test", "docker.io")}
	withRig(t, options, func(_ *testing.T, r *rig) {
		critest.Before(r.runtime, func(context.Context, *runtimeapi.PullImageRequest) error {
			r.nameWeb("docker.io/library/web:1")
			return nil
		})
		critest.After(r.runtime, func(context.Context, *runtimeapi.PullImageRequest) error {
			r.runtime.AddImage(&runtimeapi.Image{Id: webID, RepoTags: []string{web}})
			return nil
		})
		r.mustPull("web:1", "alice")
		r.expectUsers("after a pull of web:1", web)
		r.expectUsers("after a pull of web:1", webID, "alice")
	})
}

func TestPodsThatShareAPullAreEachRecorded(t *testing.T) {
	withPrivateRig(t, privateOptions(t), func(t *testing.T, r *rig) {
		pulls := r.gatePulls()
		first, second := r.begin(r.ctx, newPod("alice", "alice"), web), r.begin(r.ctx, newPod("copy", "copy"), web)
		other := r.begin(r.ctx, newPod("bob", "bob"), web)
		close(pulls)
		check.Must(t, errors.Join(<-first, <-second))
		equal(t, "reason for other credentials", waitOf(t, <-other).Reason, "ErrImagePull")
		equal(t, "pulls", r.takeUsers(), []string{"alice", "bob"})
		equal(t, "recorded Secrets", len(r.savedRecord().CredentialMapping[webRepository].KubernetesSecrets), 2)
		equal(t, "intents", r.files(intentsDir), nil)
	})
}

// secretsWithUID are secrets that all have one UID.
type secretsWithUID struct {
	secrets
	uid types.UID
}

func (s *secretsWithUID) GetSecret(ctx context.Context, namespace, name string) (*v1.Secret, error) {
	secret, err := s.secrets.GetSecret(ctx, namespace, name)
	if err == nil {
		secret.UID = s.uid
	}
	return secret, err
}

func TestRotatedSecrets(t *testing.T) {
	store := &secretsWithUID{secrets{"alice": login("alice"), "copy": login("alice")}, "first"}
	options := Options{RootDir: t.TempDir(), Secrets: store}
	withPrivateRig(t, options, func(t *testing.T, r *rig) {
		r.run()
		r.mustPull(web, "alice")
		elsewhere := func(secret string) *v1.Pod {
			pod := newPod("pod", secret)
			pod.Namespace = "other"
			return pod
		}
		equal(t, "a copy in another namespace", r.admits(elsewhere("copy"), web), true)
		synctest.Wait()
		r.restart(options)

		store.secrets = secrets{"alice": login("rotated"), "copy": login("rotated-copy")}
		equal(t, "a namesake in another namespace", r.admits(elsewhere("alice"), web), false)
		equal(t, "the Secret, rotated", r.admits(newPod("pod", "alice"), web), true)
		equal(t, "the copy, rotated", r.admits(elsewhere("copy"), web), true)

		store.secrets["alice"] = strings.ReplaceAll(login("alice"), "registry.test", "other.test")
		equal(t, "the Secret, for another registry", r.admits(newPod("pod", "alice"), web), false)
		store.secrets["alice"], store.uid = login("bob"), "second"
		equal(t, "a new Secret of that name", r.admits(newPod("pod", "alice"), web), false)
	})
}

func TestContainerRestartsWhileItsSecretCannotBeRead(t *testing.T) {
	store := secrets{"alice": login("alice")}
	withPrivateRig(t, Options{Secrets: store}, func(t *testing.T, r *rig) {
		pod := newPod("pod", "alice")
		check.Must(t, r.pull(pod, web))
		clear(store)
		equal(t, "admitted in this life and in the next", []bool{r.admits(pod, web), r.admits(pod, web)}, []bool{true, false})
	})
}

func TestLoginsByTokenDiffer(t *testing.T) {
	token := func(token string) string {
		return fmt.Sprintf(`{"auths": {"registry.test": {"identitytoken": %q}}}`, token)
	}
	withRig(t, Options{Secrets: secrets{"alice": token("good"), "bob": token("bad")}}, func(_ *testing.T, r *rig) {
		r.mustPull(web, "alice")
		r.expectUsers("after a pull with a token", web, "alice")
	})
}

func TestListsOfSecretsAreBounded(t *testing.T) {
	store := secrets{"alice": login("alice")}
	withPrivateRig(t, Options{Secrets: store}, func(t *testing.T, r *rig) {
		r.mustPull(web, "alice")
		for i := range 2 * maxMatchedSecrets {
			store[fmt.Sprint(i)] = login("alice")
			equal(t, "a copy", r.admits(newPod("pod", fmt.Sprint(i)), web), true)
		}
		pull := r.records.pullsOf(webID)[0]
		equal(t, "Secrets after matches", len(pull.credentials.KubernetesSecrets), maxMatchedSecrets)

		for i := range 2 * maxOwners {
			pull.add(owner{Secret: pullSecret{Name: fmt.Sprint(i)}})
		}
		kept := pull.credentials.KubernetesSecrets
		equal(t, "oldest and count after pulls", []string{kept[0].Name, fmt.Sprint(len(kept))}, []string{"1000", "1000"})
	})
}

// accountsWithUID are accounts that all have one UID.
type accountsWithUID struct {
	accounts
	uid types.UID
}

func (a *accountsWithUID) ServiceAccounts(string) corev1.ServiceAccountInterface { return a }

func (a *accountsWithUID) Get(ctx context.Context, name string, options metav1.GetOptions) (*v1.ServiceAccount, error) {
	account, err := a.accounts.Get(ctx, name, options)
	account.UID = a.uid
	return account, err
}

func TestImageOfAServiceAccount(t *testing.T) {
	for _, cacheType := range []string{"ServiceAccount", "Token"} {
		p, store := newProvider(t, answer("Global", "", "plugin")), &accountsWithUID{uid: "first"}
		r := tokenRig(t, p, cacheType)
		options := r.opts
		options.RootDir, options.ServiceAccounts = t.TempDir(), store
		r.restart(options)
		check.Must(t, r.pull(podOf("puller", "alice"), web))
		r.restart(options)

		elsewhere := podOf("pod", "alice")
		elsewhere.Namespace = "other"
		equal(t, "the same account", r.admits(podOf("pod", "alice"), web), true)
		equal(t, "another account", r.admits(podOf("pod", "bob"), web), false)
		equal(t, "no account", r.admits(podOf("pod", ""), web), false)
		equal(t, "a namesake in another namespace", r.admits(elsewhere, web), false)
		store.uid = "second"
		equal(t, "a new account of that name", r.admits(podOf("pod", "alice"), web), false)
		options.MaySkipPull = func(*v1.Pod, string) bool { return true }
		r.restart(options)
		equal(t, "that name, offline", r.admits(podOf("pod", "alice"), web), true)
		equal(t, "another account, offline", r.admits(podOf("pod", "bob"), web), false)
		equal(t, "runs of the plugin", len(p.requests()), 1)
	}
}

func TestWithoutARootDirectory(t *testing.T) {
	options := privateOptions(t)
	options.RootDir = ""
	withPrivateRig(t, options, func(_ *testing.T, r *rig) {
		r.addImage("loaded", 1)
		r.mustPull(web, "alice")
		r.expectUsers("at first", web, "alice")

		r.restart(options)
		r.expectUsers("after a restart", web)
		r.expectUsers("after a restart", webID)
		r.expectUsers("after a restart", tagOf("loaded"), "anyone")
		r.mustPull(web, "alice")
		r.expectUsers("after another pull", web, "alice")

		r.restart(Options{})
		r.expectUsers("for a program that has no pod's credentials", web, "anyone")
	})
}
