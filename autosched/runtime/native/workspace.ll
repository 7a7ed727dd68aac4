; Made by ./regenerate from workspace.c. Do not edit.
; sources: d25d532fadb6c2a3

%union.anon.2 = type { %union.pthread_mutex_t, [88 x i8] }
%union.pthread_mutex_t = type { %struct.__pthread_mutex_s }
%struct.__pthread_mutex_s = type { i32, i32, i32, i32, i32, i16, i16, %struct.__pthread_internal_list }
%struct.__pthread_internal_list = type { ptr, ptr }
%struct.Slot = type { i64, i64, i32, i8 }
%struct.TVMFFIAny = type { i32, %union.anon, %union.anon.0 }
%union.anon = type { i32 }
%union.anon.0 = type { i64 }
%struct.Loan = type { ptr, i64, i64, i64, ptr, i32, i8, %union.sem_t }
%union.sem_t = type { i64, [24 x i8] }
%struct.CUmemPoolProps_st = type { i32, i32, %struct.CUmemLocation_st, ptr, i64, i16, [54 x i8] }
%struct.CUmemLocation_st = type { i32, i32 }

@lock = internal global %union.anon.2 zeroinitializer, align 8
@.str = private unnamed_addr constant [12 x i8] c"MemoryError\00", align 1
@.str.1 = private unnamed_addr constant [48 x i8] c"The GPU has no room for the kernel's workspace.\00", align 1
@.str.2 = private unnamed_addr constant [13 x i8] c"RuntimeError\00", align 1
@.str.3 = private unnamed_addr constant [35 x i8] c"The CUDA driver gave no workspace.\00", align 1
@slots = internal global [16 x %struct.Slot] zeroinitializer, align 16
@loans = internal unnamed_addr global ptr null, align 8
@driver.0 = internal unnamed_addr global ptr null, align 8
@driver.1 = internal unnamed_addr global ptr null, align 8
@driver.2 = internal unnamed_addr global ptr null, align 8
@driver.3 = internal unnamed_addr global ptr null, align 8
@driver.4 = internal unnamed_addr global ptr null, align 8
@driver.5 = internal unnamed_addr global ptr null, align 8
@driver.6 = internal unnamed_addr global ptr null, align 8
@driver.7 = internal unnamed_addr global ptr null, align 8
@driver.8 = internal unnamed_addr global ptr null, align 8
@driver.9 = internal unnamed_addr global ptr null, align 8
@driver.10 = internal unnamed_addr global ptr null, align 8
@driver.11 = internal unnamed_addr global ptr null, align 8
@driver.12 = internal unnamed_addr global ptr null, align 8
@driver.13 = internal unnamed_addr global ptr null, align 8
@driver.14 = internal unnamed_addr global ptr null, align 8
@driver.15 = internal unnamed_addr global ptr null, align 8
@load_driver.is_loaded = internal unnamed_addr global i8 0, align 1
@autosched_driver = external constant [0 x i8], align 1
@.str.4 = private unnamed_addr constant [16 x i8] c"cuCtxGetCurrent\00", align 1
@.str.5 = private unnamed_addr constant [25 x i8] c"cuDevicePrimaryCtxRetain\00", align 1
@.str.6 = private unnamed_addr constant [16 x i8] c"cuCtxSetCurrent\00", align 1
@.str.7 = private unnamed_addr constant [20 x i8] c"cuStreamIsCapturing\00", align 1
@.str.8 = private unnamed_addr constant [14 x i8] c"cuStreamGetId\00", align 1
@.str.9 = private unnamed_addr constant [16 x i8] c"cuMemPoolCreate\00", align 1
@.str.10 = private unnamed_addr constant [22 x i8] c"cuMemPoolSetAttribute\00", align 1
@.str.11 = private unnamed_addr constant [24 x i8] c"cuMemAllocFromPoolAsync\00", align 1
@.str.12 = private unnamed_addr constant [16 x i8] c"cuMemAllocAsync\00", align 1
@.str.13 = private unnamed_addr constant [15 x i8] c"cuMemFreeAsync\00", align 1
@.str.14 = private unnamed_addr constant [14 x i8] c"cuMemAlloc_v2\00", align 1
@.str.15 = private unnamed_addr constant [26 x i8] c"cuStreamGetCaptureInfo_v3\00", align 1
@.str.16 = private unnamed_addr constant [34 x i8] c"cuThreadExchangeStreamCaptureMode\00", align 1
@.str.17 = private unnamed_addr constant [19 x i8] c"cuUserObjectCreate\00", align 1
@.str.18 = private unnamed_addr constant [20 x i8] c"cuUserObjectRelease\00", align 1
@.str.19 = private unnamed_addr constant [24 x i8] c"cuGraphRetainUserObject\00", align 1
@pools = internal unnamed_addr global [256 x ptr] zeroinitializer, align 16

define i32 @__tvm_ffi_autosched_take_workspace(ptr nocapture noundef readnone %self, ptr nocapture noundef readonly %arguments, i32 noundef %count, ptr nocapture noundef writeonly %result) local_unnamed_addr {
entry:
  %number.i.i = alloca i64, align 8
  %memory3.i.i = alloca i64, align 8
  %mode.i.i.i = alloca i32, align 4
  %status.i.i = alloca i32, align 4
  %capture.i.i = alloca i64, align 8
  %graph.i.i = alloca ptr, align 8
  %object.i.i = alloca ptr, align 8
  %context.i.i = alloca ptr, align 8
  %capture.i = alloca i32, align 4
  %memory = alloca i64, align 8
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %memory)
  %call = tail call i32 @pthread_mutex_lock(ptr noundef nonnull @lock)
  %0 = getelementptr inbounds %struct.TVMFFIAny, ptr %arguments, i64 0, i32 2
  %1 = load i64, ptr %0, align 8
  %conv = trunc i64 %1 to i32
  %2 = getelementptr inbounds %struct.TVMFFIAny, ptr %arguments, i64 1, i32 2
  %3 = load i64, ptr %2, align 8
  %4 = load i8, ptr @load_driver.is_loaded, align 1
  %tobool.not.i.i = icmp eq i8 %4, 0
  br i1 %tobool.not.i.i, label %if.then.i.i, label %if.end.i

if.then.i.i:
  %call.i.i = tail call ptr @dlopen(ptr noundef nonnull @autosched_driver, i32 noundef 2)
  %tobool1.not.i.i = icmp eq ptr %call.i.i, null
  br i1 %tobool1.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true.i.i

land.lhs.true.i.i:
  %call2.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.4)
  store ptr %call2.i.i, ptr @driver.0, align 8
  %tobool3.not.i.i = icmp eq ptr %call2.i.i, null
  br i1 %tobool3.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true4.i.i

land.lhs.true4.i.i:
  %call5.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.5)
  store ptr %call5.i.i, ptr @driver.1, align 8
  %tobool6.not.i.i = icmp eq ptr %call5.i.i, null
  br i1 %tobool6.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true7.i.i

land.lhs.true7.i.i:
  %call8.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.6)
  store ptr %call8.i.i, ptr @driver.2, align 8
  %tobool9.not.i.i = icmp eq ptr %call8.i.i, null
  br i1 %tobool9.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true10.i.i

land.lhs.true10.i.i:
  %call11.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.7)
  store ptr %call11.i.i, ptr @driver.3, align 8
  %tobool12.not.i.i = icmp eq ptr %call11.i.i, null
  br i1 %tobool12.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true13.i.i

land.lhs.true13.i.i:
  %call14.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.8)
  store ptr %call14.i.i, ptr @driver.4, align 8
  %tobool15.not.i.i = icmp eq ptr %call14.i.i, null
  br i1 %tobool15.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true16.i.i

land.lhs.true16.i.i:
  %call17.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.9)
  store ptr %call17.i.i, ptr @driver.5, align 8
  %tobool18.not.i.i = icmp eq ptr %call17.i.i, null
  br i1 %tobool18.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true19.i.i

land.lhs.true19.i.i:
  %call20.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.10)
  store ptr %call20.i.i, ptr @driver.6, align 8
  %tobool21.not.i.i = icmp eq ptr %call20.i.i, null
  br i1 %tobool21.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true22.i.i

land.lhs.true22.i.i:
  %call23.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.11)
  store ptr %call23.i.i, ptr @driver.7, align 8
  %tobool24.not.i.i = icmp eq ptr %call23.i.i, null
  br i1 %tobool24.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true25.i.i

land.lhs.true25.i.i:
  %call26.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.12)
  store ptr %call26.i.i, ptr @driver.8, align 8
  %tobool27.not.i.i = icmp eq ptr %call26.i.i, null
  br i1 %tobool27.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true28.i.i

land.lhs.true28.i.i:
  %call29.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.13)
  store ptr %call29.i.i, ptr @driver.9, align 8
  %tobool30.not.i.i = icmp eq ptr %call29.i.i, null
  br i1 %tobool30.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true31.i.i

land.lhs.true31.i.i:
  %call32.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.14)
  store ptr %call32.i.i, ptr @driver.10, align 8
  %tobool33.not.i.i = icmp eq ptr %call32.i.i, null
  br i1 %tobool33.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true34.i.i

land.lhs.true34.i.i:
  %call35.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.15)
  store ptr %call35.i.i, ptr @driver.11, align 8
  %tobool36.not.i.i = icmp eq ptr %call35.i.i, null
  br i1 %tobool36.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true37.i.i

land.lhs.true37.i.i:
  %call38.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.16)
  store ptr %call38.i.i, ptr @driver.12, align 8
  %tobool39.not.i.i = icmp eq ptr %call38.i.i, null
  br i1 %tobool39.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true40.i.i

land.lhs.true40.i.i:
  %call41.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.17)
  store ptr %call41.i.i, ptr @driver.13, align 8
  %tobool42.not.i.i = icmp eq ptr %call41.i.i, null
  br i1 %tobool42.not.i.i, label %load_driver.exit.thread70.i, label %land.lhs.true43.i.i

land.lhs.true43.i.i:
  %call44.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.18)
  store ptr %call44.i.i, ptr @driver.14, align 8
  %tobool45.not.i.i = icmp eq ptr %call44.i.i, null
  br i1 %tobool45.not.i.i, label %load_driver.exit.thread70.i, label %load_driver.exit.i

load_driver.exit.thread70.i:
  store i8 0, ptr @load_driver.is_loaded, align 1
  br label %take.exit.thread

load_driver.exit.i:
  %call46.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.19)
  store ptr %call46.i.i, ptr @driver.15, align 8
  %tobool47.i.i = icmp ne ptr %call46.i.i, null
  %5 = zext i1 %tobool47.i.i to i8
  store i8 %5, ptr @load_driver.is_loaded, align 1
  br i1 %tobool47.i.i, label %if.end.i, label %take.exit.thread

if.end.i:
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %context.i.i)
  store ptr null, ptr %context.i.i, align 8
  %6 = load ptr, ptr @driver.0, align 8
  %call.i46.i = call i32 %6(ptr noundef nonnull %context.i.i)
  %7 = load ptr, ptr %context.i.i, align 8
  %tobool.not.i47.i = icmp eq ptr %7, null
  br i1 %tobool.not.i47.i, label %land.lhs.true.i48.i, label %ensure_context.exit.i

land.lhs.true.i48.i:
  %8 = load ptr, ptr @driver.1, align 8
  %call1.i.i = call i32 %8(ptr noundef nonnull %context.i.i, i32 noundef %conv)
  %tobool2.not.i.i = icmp eq i32 %call1.i.i, 0
  br i1 %tobool2.not.i.i, label %if.then.i49.i, label %ensure_context.exit.i

if.then.i49.i:
  %9 = load ptr, ptr @driver.2, align 8
  %10 = load ptr, ptr %context.i.i, align 8
  %call3.i.i = call i32 %9(ptr noundef %10)
  br label %ensure_context.exit.i

ensure_context.exit.i:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %context.i.i)
  %call1.i = call ptr @TVMFFIEnvGetStream(i32 noundef 2, i32 noundef %conv)
  call void @llvm.lifetime.start.p0(i64 4, ptr nonnull %capture.i)
  %11 = load ptr, ptr @driver.3, align 8
  %call2.i = call i32 %11(ptr noundef %call1.i, ptr noundef nonnull %capture.i)
  %tobool.i = icmp ne i32 %call2.i, 0
  %12 = load i32, ptr %capture.i, align 4
  %cmp.i = icmp ne i32 %12, 0
  %or.cond.i = select i1 %tobool.i, i1 true, i1 %cmp.i
  %cmp4.i = icmp ult i64 %3, 8388609
  br i1 %or.cond.i, label %if.then3.i, label %if.end11.i

if.then3.i:
  br i1 %cmp4.i, label %cond.true.i, label %if.then7.i

cond.true.i:
  call void @llvm.lifetime.start.p0(i64 4, ptr nonnull %status.i.i)
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %capture.i.i)
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %graph.i.i)
  %13 = load ptr, ptr @driver.11, align 8
  %call.i50.i = call i32 %13(ptr noundef %call1.i, ptr noundef nonnull %status.i.i, ptr noundef nonnull %capture.i.i, ptr noundef nonnull %graph.i.i, ptr noundef null, ptr noundef null, ptr noundef null)
  %tobool.not.i51.i = icmp eq i32 %call.i50.i, 0
  %14 = load i32, ptr %status.i.i, align 4
  %cmp.not.i.i = icmp eq i32 %14, 1
  %or.cond.i.i = select i1 %tobool.not.i51.i, i1 %cmp.not.i.i, i1 false
  br i1 %or.cond.i.i, label %for.cond.preheader.i.i, label %cond.end.thread75.i

for.cond.preheader.i.i:
  %loan.077.i.i = load ptr, ptr @loans, align 8
  %tobool3.not78.i.i = icmp eq ptr %loan.077.i.i, null
  br i1 %tobool3.not78.i.i, label %while.cond.i.i.i.preheader, label %for.body.lr.ph.i.i

for.body.lr.ph.i.i:
  %15 = load i64, ptr %capture.i.i, align 8
  br label %for.body.i.i

for.body.i.i:
  %loan.079.i.i = phi ptr [ %loan.077.i.i, %for.body.lr.ph.i.i ], [ %loan.0.i.i, %cleanup.i.i ]
  %capture4.i.i = getelementptr inbounds %struct.Loan, ptr %loan.079.i.i, i64 0, i32 3
  %16 = load i64, ptr %capture4.i.i, align 8
  %cmp5.i.i = icmp eq i64 %16, %15
  br i1 %cmp5.i.i, label %land.lhs.true.i52.i, label %cleanup.i.i

land.lhs.true.i52.i:
  %stream6.i.i = getelementptr inbounds %struct.Loan, ptr %loan.079.i.i, i64 0, i32 4
  %17 = load ptr, ptr %stream6.i.i, align 8
  %cmp7.i.i = icmp eq ptr %17, %call1.i
  br i1 %cmp7.i.i, label %land.rhs.i53.i, label %cleanup.i.i

land.rhs.i53.i:
  %device8.i.i = getelementptr inbounds %struct.Loan, ptr %loan.079.i.i, i64 0, i32 5
  %18 = load i32, ptr %device8.i.i, align 8
  %cmp9.i.i = icmp eq i32 %18, %conv
  br i1 %cmp9.i.i, label %land.lhs.true11.i.i, label %cleanup.i.i

land.lhs.true11.i.i:
  %bytes12.i.i = getelementptr inbounds %struct.Loan, ptr %loan.079.i.i, i64 0, i32 2
  %19 = load i64, ptr %bytes12.i.i, align 8
  %cmp13.not.i.i = icmp ult i64 %19, %3
  br i1 %cmp13.not.i.i, label %cleanup.i.i, label %land.lhs.true14.i.i

land.lhs.true14.i.i:
  %is_busy.i.i = getelementptr inbounds %struct.Loan, ptr %loan.079.i.i, i64 0, i32 6
  %20 = load i8, ptr %is_busy.i.i, align 4
  %tobool15.not.i54.i = icmp eq i8 %20, 0
  br i1 %tobool15.not.i54.i, label %cond.end.thread78.i, label %cleanup.i.i

cond.end.thread78.i:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %graph.i.i)
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %capture.i.i)
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %status.i.i)
  br label %if.end9.i

cleanup.i.i:
  %loan.0.i.i = load ptr, ptr %loan.079.i.i, align 8
  %tobool3.not.i55.i = icmp eq ptr %loan.0.i.i, null
  br i1 %tobool3.not.i55.i, label %while.cond.i.i.i.preheader, label %for.body.i.i

while.cond.i.i.i.preheader:
  br label %while.cond.i.i.i

while.cond.i.i.i:
  %size.0.i.i.i = phi i64 [ %mul.i.i.i, %while.cond.i.i.i ], [ 262144, %while.cond.i.i.i.preheader ]
  %cmp.i.i.i = icmp ult i64 %size.0.i.i.i, %3
  %mul.i.i.i = shl i64 %size.0.i.i.i, 1
  br i1 %cmp.i.i.i, label %while.cond.i.i.i, label %for.cond.preheader.i.i.i

for.cond.preheader.i.i.i:
  br i1 %tobool3.not78.i.i, label %for.end.i.i.i, label %for.body.i.i.i

for.body.i.i.i:
  %loan.047.i.i.i = phi ptr [ %loan.0.i.i.i, %for.inc.i.i.i ], [ %loan.077.i.i, %for.cond.preheader.i.i.i ]
  %device1.i.i.i = getelementptr inbounds %struct.Loan, ptr %loan.047.i.i.i, i64 0, i32 5
  %21 = load i32, ptr %device1.i.i.i, align 8
  %cmp2.i.i.i = icmp eq i32 %21, %conv
  br i1 %cmp2.i.i.i, label %land.lhs.true.i.i.i, label %for.inc.i.i.i

land.lhs.true.i.i.i:
  %bytes3.i.i.i = getelementptr inbounds %struct.Loan, ptr %loan.047.i.i.i, i64 0, i32 2
  %22 = load i64, ptr %bytes3.i.i.i, align 8
  %cmp4.i.i.i = icmp eq i64 %22, %size.0.i.i.i
  br i1 %cmp4.i.i.i, label %land.lhs.true5.i.i.i, label %for.inc.i.i.i

land.lhs.true5.i.i.i:
  %returned.i.i.i = getelementptr inbounds %struct.Loan, ptr %loan.047.i.i.i, i64 0, i32 7
  %call.i.i.i = call i32 @sem_trywait(ptr noundef nonnull %returned.i.i.i)
  %tobool6.not.i.i.i = icmp eq i32 %call.i.i.i, 0
  br i1 %tobool6.not.i.i.i, label %if.end24.i.i, label %for.inc.i.i.i

for.inc.i.i.i:
  %loan.0.i.i.i = load ptr, ptr %loan.047.i.i.i, align 8
  %tobool.not.i.i.i = icmp eq ptr %loan.0.i.i.i, null
  br i1 %tobool.not.i.i.i, label %for.end.i.i.i, label %for.body.i.i.i

for.end.i.i.i:
  %call8.i.i.i = call noalias dereferenceable_or_null(80) ptr @calloc(i64 noundef 1, i64 noundef 80)
  %tobool9.not.i.i.i = icmp eq ptr %call8.i.i.i, null
  br i1 %tobool9.not.i.i.i, label %cond.end.thread75.i, label %if.end11.i.i.i

if.end11.i.i.i:
  call void @llvm.lifetime.start.p0(i64 4, ptr nonnull %mode.i.i.i)
  store i32 2, ptr %mode.i.i.i, align 4
  %23 = load ptr, ptr @driver.12, align 8
  %call12.i.i.i = call i32 %23(ptr noundef nonnull %mode.i.i.i)
  %24 = load ptr, ptr @driver.10, align 8
  %memory.i.i.i = getelementptr inbounds %struct.Loan, ptr %call8.i.i.i, i64 0, i32 1
  %call13.i.i.i = call i32 %24(ptr noundef nonnull %memory.i.i.i, i64 noundef %size.0.i.i.i)
  %25 = load ptr, ptr @driver.12, align 8
  %call14.i.i.i = call i32 %25(ptr noundef nonnull %mode.i.i.i)
  %tobool15.not.i.i.i = icmp eq i32 %call13.i.i.i, 0
  br i1 %tobool15.not.i.i.i, label %spare_loan.exit.i.i, label %spare_loan.exit.thread72.i.i

spare_loan.exit.thread72.i.i:
  call void @free(ptr noundef nonnull %call8.i.i.i)
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %mode.i.i.i)
  br label %cond.end.thread75.i

spare_loan.exit.i.i:
  %returned18.i.i.i = getelementptr inbounds %struct.Loan, ptr %call8.i.i.i, i64 0, i32 7
  %call19.i.i.i = call i32 @sem_init(ptr noundef nonnull %returned18.i.i.i, i32 noundef 0, i32 noundef 0)
  %26 = load ptr, ptr @loans, align 8
  store ptr %26, ptr %call8.i.i.i, align 8
  %bytes21.i.i.i = getelementptr inbounds %struct.Loan, ptr %call8.i.i.i, i64 0, i32 2
  store i64 %size.0.i.i.i, ptr %bytes21.i.i.i, align 8
  %device22.i.i.i = getelementptr inbounds %struct.Loan, ptr %call8.i.i.i, i64 0, i32 5
  store i32 %conv, ptr %device22.i.i.i, align 8
  store ptr %call8.i.i.i, ptr @loans, align 8
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %mode.i.i.i)
  br label %if.end24.i.i

if.end24.i.i:
  %retval.3.i71.i.i = phi ptr [ %call8.i.i.i, %spare_loan.exit.i.i ], [ %loan.047.i.i.i, %land.lhs.true5.i.i.i ]
  %capture25.i.i = getelementptr inbounds %struct.Loan, ptr %retval.3.i71.i.i, i64 0, i32 3
  store i64 -1, ptr %capture25.i.i, align 8
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %object.i.i)
  %27 = load ptr, ptr @driver.13, align 8
  %returned.i.i = getelementptr inbounds %struct.Loan, ptr %retval.3.i71.i.i, i64 0, i32 7
  %call26.i56.i = call i32 %27(ptr noundef nonnull %object.i.i, ptr noundef nonnull %returned.i.i, ptr noundef nonnull @sem_post, i32 noundef 1, i32 noundef 1)
  %tobool27.not.i57.i = icmp eq i32 %call26.i56.i, 0
  br i1 %tobool27.not.i57.i, label %if.end31.i.i, label %if.then28.i.i

if.then28.i.i:
  %call30.i.i = call i32 @sem_post(ptr noundef nonnull %returned.i.i)
  br label %cond.end.thread83.i

if.end31.i.i:
  %28 = load ptr, ptr @driver.15, align 8
  %29 = load ptr, ptr %graph.i.i, align 8
  %30 = load ptr, ptr %object.i.i, align 8
  %call32.i58.i = call i32 %28(ptr noundef %29, ptr noundef %30, i32 noundef 1, i32 noundef 1)
  %tobool33.not.i59.i = icmp eq i32 %call32.i58.i, 0
  br i1 %tobool33.not.i59.i, label %cond.end.i, label %if.then34.i.i

if.then34.i.i:
  %31 = load ptr, ptr @driver.14, align 8
  %32 = load ptr, ptr %object.i.i, align 8
  %call35.i60.i = call i32 %31(ptr noundef %32, i32 noundef 1)
  br label %cond.end.thread83.i

cond.end.thread75.i:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %graph.i.i)
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %capture.i.i)
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %status.i.i)
  br label %if.then7.i

cond.end.thread83.i:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %object.i.i)
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %graph.i.i)
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %capture.i.i)
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %status.i.i)
  br label %if.then7.i

cond.end.i:
  %33 = load i64, ptr %capture.i.i, align 8
  store i64 %33, ptr %capture25.i.i, align 8
  %stream38.i.i = getelementptr inbounds %struct.Loan, ptr %retval.3.i71.i.i, i64 0, i32 4
  store ptr %call1.i, ptr %stream38.i.i, align 8
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %object.i.i)
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %graph.i.i)
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %capture.i.i)
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %status.i.i)
  br label %if.end9.i

if.then7.i:
  %34 = load ptr, ptr @driver.8, align 8
  %call8.i = call i32 %34(ptr noundef nonnull %memory, i64 noundef %3, ptr noundef %call1.i)
  br label %take.exit

if.end9.i:
  %retval.5.i81.i = phi ptr [ %loan.079.i.i, %cond.end.thread78.i ], [ %retval.3.i71.i.i, %cond.end.i ]
  %is_busy.i = getelementptr inbounds %struct.Loan, ptr %retval.5.i81.i, i64 0, i32 6
  store i8 1, ptr %is_busy.i, align 4
  %memory10.i = getelementptr inbounds %struct.Loan, ptr %retval.5.i81.i, i64 0, i32 1
  %35 = load i64, ptr %memory10.i, align 8
  br label %take.exit.thread14

if.end11.i:
  br i1 %cmp4.i, label %cond.true13.i, label %if.then19.i

cond.true13.i:
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %number.i.i)
  %36 = load ptr, ptr @driver.4, align 8
  %call.i61.i = call i32 %36(ptr noundef %call1.i, ptr noundef nonnull %number.i.i)
  %tobool.not.i62.i = icmp eq i32 %call.i61.i, 0
  br i1 %tobool.not.i62.i, label %for.body.i64.i.preheader, label %cond.end16.thread88.i

for.body.i64.i.preheader:
  %.pre37.i.i = load i64, ptr %number.i.i, align 8
  br label %for.body.i64.i

for.body.i64.i:
  %slot.036.i.i = phi ptr [ %incdec.ptr.i.i, %for.inc.i.i ], [ @slots, %for.body.i64.i.preheader ]
  %37 = load i64, ptr %slot.036.i.i, align 8
  %tobool1.not.i63.i = icmp eq i64 %37, 0
  br i1 %tobool1.not.i63.i, label %if.then2.i.i, label %if.end11.i.i

if.then2.i.i:
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %memory3.i.i)
  %call4.i.i = call fastcc i32 @from_pool(i32 noundef %conv, i64 noundef 8388608, ptr noundef %call1.i, ptr noundef nonnull %memory3.i.i)
  %tobool5.not.i.i = icmp eq i32 %call4.i.i, 0
  br i1 %tobool5.not.i.i, label %land.lhs.true16.i67.i.thread, label %cleanup21.critedge.i.i

land.lhs.true16.i67.i.thread:
  %38 = load i64, ptr %memory3.i.i, align 8
  %39 = load i64, ptr %number.i.i, align 8
  store i64 %38, ptr %slot.036.i.i, align 8
  %.compoundliteral.sroa.2.0..sroa_idx.i.i = getelementptr inbounds i8, ptr %slot.036.i.i, i64 8
  store i64 %39, ptr %.compoundliteral.sroa.2.0..sroa_idx.i.i, align 8
  %.compoundliteral.sroa.3.0..sroa_idx.i.i = getelementptr inbounds i8, ptr %slot.036.i.i, i64 16
  store i32 %conv, ptr %.compoundliteral.sroa.3.0..sroa_idx.i.i, align 8
  %.compoundliteral.sroa.4.0..sroa_idx.i.i = getelementptr inbounds i8, ptr %slot.036.i.i, i64 20
  store i8 0, ptr %.compoundliteral.sroa.4.0..sroa_idx.i.i, align 4
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %memory3.i.i)
  br label %if.end21.i

if.end11.i.i:
  %stream12.phi.trans.insert.i.i = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 0, i32 1
  %.pre.i.i = load i64, ptr %stream12.phi.trans.insert.i.i, align 8
  %cmp13.i.i = icmp eq i64 %.pre.i.i, %.pre37.i.i
  br i1 %cmp13.i.i, label %land.lhs.true.i65.i, label %for.inc.i.i

land.lhs.true.i65.i:
  %device14.i.phi.trans.insert.i = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 0, i32 2
  %.pre.i = load i32, ptr %device14.i.phi.trans.insert.i, align 8
  %cmp15.i.i = icmp eq i32 %.pre.i, %conv
  br i1 %cmp15.i.i, label %land.lhs.true16.i67.i, label %for.inc.i.i

land.lhs.true16.i67.i:
  %is_busy17.i.i.phi.trans.insert = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 0, i32 3
  %.pre = load i8, ptr %is_busy17.i.i.phi.trans.insert, align 4
  %tobool18.not.i66.i = icmp eq i8 %.pre, 0
  br i1 %tobool18.not.i66.i, label %if.end21.i, label %for.inc.i.i

for.inc.i.i:
  %incdec.ptr.i.i = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 1
  %cmp.not.i68.i = icmp ult ptr %incdec.ptr.i.i, getelementptr inbounds ([16 x %struct.Slot], ptr @slots, i64 1, i64 0)
  br i1 %cmp.not.i68.i, label %for.body.i64.i, label %cond.end16.thread88.i

cleanup21.critedge.i.i:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %memory3.i.i)
  br label %cond.end16.thread88.i

cond.end16.thread88.i:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %number.i.i)
  br label %if.then19.i

if.then19.i:
  %call20.i = call fastcc i32 @from_pool(i32 noundef %conv, i64 noundef %3, ptr noundef %call1.i, ptr noundef nonnull %memory)
  br label %take.exit

if.end21.i:
  %40 = phi i64 [ %38, %land.lhs.true16.i67.i.thread ], [ %37, %land.lhs.true16.i67.i ]
  %is_busy17.i.i = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 0, i32 3
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %number.i.i)
  store i8 1, ptr %is_busy17.i.i, align 4
  br label %take.exit.thread14

take.exit.thread:
  %call312 = tail call i32 @pthread_mutex_unlock(ptr noundef nonnull @lock)
  br label %if.then5

take.exit.thread14:
  %storemerge = phi i64 [ %40, %if.end21.i ], [ %35, %if.end9.i ]
  store i64 %storemerge, ptr %memory, align 8
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %capture.i)
  %call316 = call i32 @pthread_mutex_unlock(ptr noundef nonnull @lock)
  br label %if.end6

take.exit:
  %retval.2.i = phi i32 [ %call8.i, %if.then7.i ], [ %call20.i, %if.then19.i ]
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %capture.i)
  %call3 = call i32 @pthread_mutex_unlock(ptr noundef nonnull @lock)
  switch i32 %retval.2.i, label %if.then5 [
    i32 2, label %if.then
    i32 0, label %take.exit.if.end6_crit_edge
  ]

take.exit.if.end6_crit_edge:
  %.pre23 = load i64, ptr %memory, align 8
  br label %if.end6

if.then:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr noundef nonnull @.str, ptr noundef nonnull @.str.1)
  br label %cleanup

if.then5:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr noundef nonnull @.str.2, ptr noundef nonnull @.str.3)
  br label %cleanup

if.end6:
  %41 = phi i64 [ %.pre23, %take.exit.if.end6_crit_edge ], [ %storemerge, %take.exit.thread14 ]
  store i32 4, ptr %result, align 8
  %42 = inttoptr i64 %41 to ptr
  %43 = getelementptr inbounds %struct.TVMFFIAny, ptr %result, i64 0, i32 2
  store ptr %42, ptr %43, align 8
  br label %cleanup

cleanup:
  %retval.0 = phi i32 [ -1, %if.then ], [ -1, %if.then5 ], [ 0, %if.end6 ]
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %memory)
  ret i32 %retval.0
}

declare void @llvm.lifetime.start.p0(i64 immarg, ptr nocapture)

declare i32 @pthread_mutex_lock(ptr noundef) local_unnamed_addr

declare i32 @pthread_mutex_unlock(ptr noundef) local_unnamed_addr

declare void @TVMFFIErrorSetRaisedFromCStr(ptr noundef, ptr noundef) local_unnamed_addr

declare void @llvm.lifetime.end.p0(i64 immarg, ptr nocapture)

define i32 @__tvm_ffi_autosched_give_back_workspace(ptr nocapture noundef readnone %self, ptr nocapture noundef readonly %arguments, i32 noundef %count, ptr nocapture noundef readnone %result) local_unnamed_addr {
entry:
  %0 = getelementptr inbounds %struct.TVMFFIAny, ptr %arguments, i64 1, i32 2
  %1 = load ptr, ptr %0, align 8
  %2 = ptrtoint ptr %1 to i64
  %call = tail call i32 @pthread_mutex_lock(ptr noundef nonnull @lock)
  br label %land.rhs

land.rhs:
  %slot.038 = phi ptr [ @slots, %entry ], [ %incdec.ptr, %while.body ]
  %3 = load i64, ptr %slot.038, align 8
  %cmp2.not = icmp eq i64 %3, %2
  br i1 %cmp2.not, label %if.then, label %while.body

while.body:
  %incdec.ptr = getelementptr inbounds %struct.Slot, ptr %slot.038, i64 1
  %cmp = icmp ult ptr %incdec.ptr, getelementptr inbounds ([16 x %struct.Slot], ptr @slots, i64 1, i64 0)
  br i1 %cmp, label %land.rhs, label %while.cond4.preheader

while.cond4.preheader:
  %4 = load ptr, ptr @loans, align 8
  %tobool.not40 = icmp eq ptr %4, null
  br i1 %tobool.not40, label %if.else15, label %land.rhs5

land.rhs5:
  %loan.041 = phi ptr [ %6, %while.body9 ], [ %4, %while.cond4.preheader ]
  %memory6 = getelementptr inbounds %struct.Loan, ptr %loan.041, i64 0, i32 1
  %5 = load i64, ptr %memory6, align 8
  %cmp7.not = icmp eq i64 %5, %2
  br i1 %cmp7.not, label %while.end10.thread, label %while.body9

while.body9:
  %6 = load ptr, ptr %loan.041, align 8
  %tobool.not = icmp eq ptr %6, null
  br i1 %tobool.not, label %while.end10, label %land.rhs5

while.end10:
  br i1 %cmp2.not, label %if.then, label %if.else15

while.end10.thread:
  br i1 %cmp2.not, label %if.then, label %if.then13

if.then:
  %slot.03748 = phi ptr [ getelementptr inbounds ([16 x %struct.Slot], ptr @slots, i64 1, i64 0, i32 0), %while.end10.thread ], [ getelementptr inbounds ([16 x %struct.Slot], ptr @slots, i64 1, i64 0, i32 0), %while.end10 ], [ %slot.038, %land.rhs ]
  %is_busy = getelementptr inbounds %struct.Slot, ptr %slot.03748, i64 0, i32 3
  store i8 0, ptr %is_busy, align 4
  br label %if.end19

if.then13:
  %is_busy14 = getelementptr inbounds %struct.Loan, ptr %loan.041, i64 0, i32 6
  store i8 0, ptr %is_busy14, align 4
  br label %if.end19

if.else15:
  %7 = load ptr, ptr @driver.9, align 8
  %8 = getelementptr inbounds %struct.TVMFFIAny, ptr %arguments, i64 0, i32 2
  %9 = load i64, ptr %8, align 8
  %conv = trunc i64 %9 to i32
  %call17 = tail call ptr @TVMFFIEnvGetStream(i32 noundef 2, i32 noundef %conv)
  %call18 = tail call i32 %7(i64 noundef %2, ptr noundef %call17)
  br label %if.end19

if.end19:
  %call20 = tail call i32 @pthread_mutex_unlock(ptr noundef nonnull @lock)
  ret i32 0
}

declare ptr @TVMFFIEnvGetStream(i32 noundef, i32 noundef) local_unnamed_addr

define internal fastcc i32 @from_pool(i32 noundef %device, i64 noundef %bytes, ptr noundef %stream, ptr noundef %memory) unnamed_addr {
entry:
  %properties = alloca %struct.CUmemPoolProps_st, align 8
  %pool = alloca ptr, align 8
  %kept = alloca i64, align 8
  %idxprom = sext i32 %device to i64
  %arrayidx = getelementptr inbounds [256 x ptr], ptr @pools, i64 0, i64 %idxprom
  %0 = load ptr, ptr %arrayidx, align 8
  %tobool.not = icmp eq ptr %0, null
  br i1 %tobool.not, label %if.then, label %if.end8

if.then:
  call void @llvm.lifetime.start.p0(i64 88, ptr nonnull %properties)
  call void @llvm.memset.p0.i64(ptr noundef nonnull align 8 dereferenceable(88) %properties, i8 0, i64 88, i1 false)
  store i32 1, ptr %properties, align 8
  %location = getelementptr inbounds %struct.CUmemPoolProps_st, ptr %properties, i64 0, i32 2
  store i32 1, ptr %location, align 8
  %id = getelementptr inbounds %struct.CUmemPoolProps_st, ptr %properties, i64 0, i32 2, i32 1
  store i32 %device, ptr %id, align 4
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %pool)
  %1 = load ptr, ptr @driver.5, align 8
  %call = call i32 %1(ptr noundef nonnull %pool, ptr noundef nonnull %properties)
  %tobool1.not.not = icmp eq i32 %call, 0
  br i1 %tobool1.not.not, label %cleanup.thread, label %cleanup

cleanup.thread:
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %kept)
  store i64 -1, ptr %kept, align 8
  %2 = load ptr, ptr @driver.6, align 8
  %3 = load ptr, ptr %pool, align 8
  %call3 = call i32 %2(ptr noundef %3, i32 noundef 4, ptr noundef nonnull %kept)
  %4 = load ptr, ptr %pool, align 8
  store ptr %4, ptr %arrayidx, align 8
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %kept)
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %pool)
  call void @llvm.lifetime.end.p0(i64 88, ptr nonnull %properties)
  br label %if.end8

cleanup:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %pool)
  call void @llvm.lifetime.end.p0(i64 88, ptr nonnull %properties)
  br label %return

if.end8:
  %5 = phi ptr [ %4, %cleanup.thread ], [ %0, %entry ]
  %6 = load ptr, ptr @driver.7, align 8
  %call11 = call i32 %6(ptr noundef %memory, i64 noundef %bytes, ptr noundef %5, ptr noundef %stream)
  br label %return

return:
  %retval.1 = phi i32 [ %call11, %if.end8 ], [ %call, %cleanup ]
  ret i32 %retval.1
}

declare ptr @dlopen(ptr noundef, i32 noundef) local_unnamed_addr

declare ptr @dlsym(ptr noundef, ptr noundef) local_unnamed_addr

declare i32 @sem_post(ptr noundef)

declare i32 @sem_trywait(ptr noundef) local_unnamed_addr

declare noalias noundef ptr @calloc(i64 noundef, i64 noundef) local_unnamed_addr

declare void @free(ptr allocptr nocapture noundef) local_unnamed_addr

declare i32 @sem_init(ptr noundef, i32 noundef, i32 noundef) local_unnamed_addr

declare void @llvm.memset.p0.i64(ptr nocapture writeonly, i8, i64, i1 immarg)

