#include "launch/compiler.h"

#include <glob.h>
#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <sstream>
#include <thread>
#include <utility>

#include "base/caches.h"
#include "base/error.h"
#include "base/statistics.h"
#include "launch/ptx.h"
#include "vendor/nvrtc.h"

namespace ltblas {
namespace {

namespace fs = std::filesystem;

constexpr char kFileSeparator = '\f';
constexpr char kLanguageOption[] = "--std=c++17";
constexpr uintmax_t kMaxFileBytes = 64 << 20;
// Each compile takes a few hundred megabytes.
constexpr unsigned kMaxCompilesAtOnce = 16;

// Statics here are never destroyed, because XLA's threads may run while the process exits.
fs::path& KernelFolder() {
  static auto* folder = new fs::path;
  return *folder;
}

OnceCache<Build, Binary>& Binaries() {
  static auto* binaries = new OnceCache<Build, Binary>;
  return *binaries;
}

std::vector<std::string> Split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(std::move(part));
  return parts;
}

std::optional<std::string> ReadFile(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error || size > kMaxFileBytes) return std::nullopt;
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), size)) return std::nullopt;
  return bytes;
}

void AddWithHeaders(const std::string& name, const fs::path& folder,
                    std::map<std::string, std::string>& files) {
  if (files.contains(name)) return;
  const std::string text =
      ReadKernelFile(fs::exists(folder / name) ? folder / name : fs::path(name));
  Require(text.find(kFileSeparator) == std::string::npos, name, " holds a form feed");
  files[name] = text;
  for (const std::string& line : Split(text, '\n')) {
    char header[256];
    if (std::sscanf(line.c_str(), " # include \"%255[^\"]", header) == 1) {
      AddWithHeaders(header, folder, files);
    }
  }
}

Binary Compile(const Build& build) {
  // The last separator gives an empty source its one part.
  const std::vector<std::string> parts = Split(build.source + kFileSeparator, kFileSeparator);
  std::vector<nvrtc::Header> headers;
  for (size_t i = 1; i < parts.size(); ++i) {
    const size_t end_of_name = parts[i].find('\n');
    headers.push_back({parts[i].substr(0, end_of_name), parts[i].substr(end_of_name + 1)});
  }
  std::vector<std::string> options = Split(build.options, '\n');
  // Without this, CUDA 12 takes a generic lambda for a host function.
  options.push_back("--device-as-default-execution-space");
  options.push_back("--gpu-architecture=" + build.target);
  options.push_back(kLanguageOption);

  struct Counted {
    Counted() { ++statistics.compiles, ++statistics.compiles_running; }
    ~Counted() { --statistics.compiles_running; }
  } const counted;
  try {
    nvrtc::Output output = nvrtc::Compile(parts.front(), headers, options);
    if (!output.cubin.empty() && MisleadsAssembler(output.ptx)) {
      ++statistics.cautious_compiles;
      options.push_back("--ptxas-options=-O1");
      output = nvrtc::Compile(parts.front(), headers, options);
    }
    return {output.cubin.empty() ? output.ptx : output.cubin, EntriesOf(output.ptx)};
  } catch (const Error& error) {
    throw Error(error.kind(),
                Concat("NVRTC cannot compile for ", build.target, ": ", error.what()));
  }
}

// Gives the FNV-1a hash as 16 hexadecimal digits.
std::string Checksum(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016llx", static_cast<unsigned long long>(hash));
  return digits;
}

// A binary's file holds a checksum of the rest, the whole key, the entries, a zero byte and the
// image. The driver could crash on a damaged image, and two keys may share a file's name.
class BinaryFile {
 public:
  BinaryFile(const Build& build, const fs::path& folder)
      : key_(Concat(CompilerName(), '\0', kLanguageOption, '\0', build.target, '\0', build.options,
                    '\0', build.source, '\0')),
        path_(folder / (Checksum(key_) + ".bin")) {}

  std::optional<Binary> Read() const {
    const std::string bytes = ReadFile(path_).value_or("");
    const size_t checksum_bytes = Checksum("").size();
    if (bytes.size() < checksum_bytes) return std::nullopt;
    std::string_view rest = std::string_view(bytes).substr(checksum_bytes);
    if (!bytes.starts_with(Checksum(rest)) || !rest.starts_with(key_)) return std::nullopt;
    rest.remove_prefix(key_.size());
    const size_t end = rest.find('\0');
    return Binary{std::string(rest.substr(end + 1)), std::string(rest.substr(0, end))};
  }

  // Each writer renames a file of its own, so writers need no lock. A failure is not an error,
  // since the next process only has to compile again.
  void Write(const Binary& binary) const {
    const std::string rest = key_ + binary.entries + '\0' + binary.image;
    const fs::path partial = Concat(path_.string(), ".", std::random_device()(), ".partial");
    std::error_code ignored;
    fs::create_directories(path_.parent_path(), ignored);
    std::ofstream file(partial, std::ios::binary);
    file << Checksum(rest) << rest;
    file.close();
    if (file) fs::rename(partial, path_, ignored);
    fs::remove(partial, ignored);
  }

 private:
  // NVRTC's version leaves out the patch release, which the library's size tells apart.
  static std::string CompilerName() {
    std::error_code ignored;
    return Concat(nvrtc::Version(), " ", fs::file_size(nvrtc::Get().library.path(), ignored));
  }

  std::string key_;
  fs::path path_;
};

const Binary& BinaryIn(const fs::path& folder, const Build& build) {
  return Binaries().GetOrMake(build, [&] {
    const BinaryFile file(build, folder);
    if (std::optional<Binary> kept = file.Read()) {
      ++statistics.binaries_read;
      return *std::move(kept);
    }
    Binary binary = Compile(build);
    file.Write(binary);
    return binary;
  });
}

// Expands a leading "~" or "~user", as Python's os.path.expanduser does.
fs::path ExpandHome(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::string head = path.substr(0, path.find('/'));
  // glob is not safe in threads when it expands a tilde.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  glob_t found{};
  const bool is_known = glob(head.c_str(), GLOB_TILDE | GLOB_NOCHECK, nullptr, &found) == 0;
  const std::string home = is_known ? found.gl_pathv[0] : head;
  globfree(&found);
  return home + path.substr(head.size());
}

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

struct Job {
  fs::path folder;
  Build build;

  bool operator==(const Job&) const = default;
};

// Runs background compiles in the order of their arrival, on a limited number of threads.
class CompileQueue {
 public:
  static CompileQueue& Get() {
    static CompileQueue* queue = [] {
      // A forked process has none of the threads, so it must not wait for them.
      pthread_atfork(nullptr, nullptr, [] { queue = new CompileQueue; });
      return new CompileQueue;
    }();
    return *queue;
  }

  void Add(Job job) {
    const std::lock_guard lock(mutex_);
    if (is_stopped_ || std::ranges::find(waiting_, job) != waiting_.end()) return;
    waiting_.push_back(std::move(job));
    if (workers_ == limit_) return;
    std::thread(&CompileQueue::Work, this).detach();
    ++workers_;
  }

  void Finish() {
    std::unique_lock lock(mutex_);
    worker_ended_.wait(lock, [&] { return workers_ == 0; });
  }

  void Stop() {
    std::unique_lock lock(mutex_);
    is_stopped_ = true;
    worker_ended_.wait(lock, [&] { return workers_ == 0; });
  }

 private:
  void Work() {
    std::unique_lock lock(mutex_);
    while (!is_stopped_ && !waiting_.empty()) {
      const Job job = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      try {
        BinaryIn(job.folder, job.build);
      } catch (const std::exception&) {
        // No failure is cached, so the thread that needs the binary meets it again and reports it.
      }
      lock.lock();
    }
    --workers_;
    // NVRTC's thread-local objects must be gone before the process may exit.
    std::notify_all_at_thread_exit(worker_ended_, std::move(lock));
  }

  const unsigned limit_ = std::clamp(std::thread::hardware_concurrency(), 2u, kMaxCompilesAtOnce);
  std::mutex mutex_;
  std::condition_variable worker_ended_;
  std::deque<Job> waiting_;
  unsigned workers_ = 0;
  bool is_stopped_ = false;
};

std::string Dotted(int64_t capability) { return Concat(capability / 10, ".", capability % 10); }

}  // namespace

void SetKernelFolder(fs::path folder) { KernelFolder() = std::move(folder); }

std::string ReadKernelFile(const fs::path& file) {
  const fs::path path = KernelFolder() / file;
  if (std::optional<std::string> text = ReadFile(path)) return *std::move(text);
  throw Error(ErrorKind::kUnavailable, Concat("cannot read the kernel's file ", path.string()));
}

std::string ReadSource(const fs::path& file, std::string_view definitions) {
  const std::string name = file.filename();
  std::map<std::string, std::string> files;
  const fs::path path = KernelFolder() / file;
  Require(fs::exists(path), "there is no kernel file ", path.string());
  AddWithHeaders(name, path.parent_path(), files);
  std::string source = Concat(definitions, "#include \"", name, "\"\n");
  for (const auto& [header, text] : files) source += Concat(kFileSeparator, header, '\n', text);
  return source;
}

std::string TargetFor(std::string_view architecture, int64_t least_capability, int capability) {
  // Machine code for a named architecture runs on that one alone.
  const bool is_exact = architecture.starts_with("sm_");
  if (is_exact ? capability != least_capability : capability < least_capability) {
    throw Error(ErrorKind::kUnsupported,
                Concat("the kernel needs compute capability ", Dotted(least_capability),
                       is_exact ? Concat(" exactly (", architecture, ")") : " or later",
                       ", and the card has ", Dotted(capability)));
  }
  return architecture.empty() ? Concat("sm_", capability) : std::string(architecture);
}

Binary Binary::OfPtx(const std::string& ptx) { return {ptx, EntriesOf(ptx)}; }

std::vector<int64_t> Binary::ParameterBytes(std::string_view kernel) const {
  const std::string opening = Concat(".entry ", kernel, "(");
  const size_t found = entries.find(opening);
  Require(found != std::string::npos, "the source has no extern \"C\" kernel named ", kernel);
  const size_t start = found + opening.size();
  std::vector<int64_t> sizes;
  for (const auto& each : Split(entries.substr(start, entries.find(')', start) - start), ',')) {
    if (each.find(".param") != std::string::npos) sizes.push_back(DeclaredBytes(each));
  }
  return sizes;
}

fs::path BinaryFolder() {
  if (const std::string chosen = Variable("JAX_LTBLAS_CACHE_DIR"); !chosen.empty()) {
    return fs::absolute(ExpandHome(chosen)) / "kernels";
  }
  fs::path base = Variable("XDG_CACHE_HOME");
  if (!base.is_absolute()) base = ExpandHome("~/.cache");
  // With no home folder either, writing fails.
  if (!base.is_absolute()) base = "/dev/null";
  return base / "jax_ltblas" / "kernels";
}

const Binary& BinaryOf(const Build& build) { return BinaryIn(BinaryFolder(), build); }

void StartCompile(Build build) {
  if (Binaries().WasAskedFor(build)) return;
  CompileQueue::Get().Add({BinaryFolder(), std::move(build)});
}

void FinishCompiles() { CompileQueue::Get().Finish(); }

void StopCompiles() { CompileQueue::Get().Stop(); }

}  // namespace ltblas
