; Made by ./regenerate from workspace.c. Do not edit.
; sources: 2a6f98b8dd29a9ea

%union.anon.2 = type { %union.pthread_mutex_t, [88 x i8] }
%union.pthread_mutex_t = type { %struct.__pthread_mutex_s }
%struct.__pthread_mutex_s = type { i32, i32, i32, i32, i32, i16, i16, %struct.__pthread_internal_list }
%struct.__pthread_internal_list = type { ptr, ptr }
%struct.Slot = type { i64, i64, i32, i8 }
%struct.TVMFFIAny = type { i32, %union.anon, %union.anon.0 }
%union.anon = type { i32 }
%union.anon.0 = type { i64 }
%struct.CUmemPoolProps_st = type { i32, i32, %struct.CUmemLocation_st, ptr, i64, i16, [54 x i8] }
%struct.CUmemLocation_st = type { i32, i32 }

@lock = internal global %union.anon.2 zeroinitializer, align 8
@.str = private unnamed_addr constant [12 x i8] c"MemoryError\00", align 1
@.str.1 = private unnamed_addr constant [48 x i8] c"The GPU has no room for the kernel's workspace.\00", align 1
@.str.2 = private unnamed_addr constant [13 x i8] c"RuntimeError\00", align 1
@.str.3 = private unnamed_addr constant [35 x i8] c"The CUDA driver gave no workspace.\00", align 1
@slots = internal global [16 x %struct.Slot] zeroinitializer, align 16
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
@pools = internal unnamed_addr global [256 x ptr] zeroinitializer, align 16

define i32 @__tvm_ffi_autosched_take_workspace(ptr nocapture noundef readnone %self, ptr nocapture noundef readonly %arguments, i32 noundef %count, ptr nocapture noundef writeonly %result) local_unnamed_addr {
entry:
  %number.i.i = alloca i64, align 8
  %memory3.i.i = alloca i64, align 8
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
  br i1 %tobool1.not.i.i, label %load_driver.exit.thread38.i, label %land.lhs.true.i.i

land.lhs.true.i.i:
  %call2.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.4)
  store ptr %call2.i.i, ptr @driver.0, align 8
  %tobool3.not.i.i = icmp eq ptr %call2.i.i, null
  br i1 %tobool3.not.i.i, label %load_driver.exit.thread38.i, label %land.lhs.true4.i.i

land.lhs.true4.i.i:
  %call5.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.5)
  store ptr %call5.i.i, ptr @driver.1, align 8
  %tobool6.not.i.i = icmp eq ptr %call5.i.i, null
  br i1 %tobool6.not.i.i, label %load_driver.exit.thread38.i, label %land.lhs.true7.i.i

land.lhs.true7.i.i:
  %call8.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.6)
  store ptr %call8.i.i, ptr @driver.2, align 8
  %tobool9.not.i.i = icmp eq ptr %call8.i.i, null
  br i1 %tobool9.not.i.i, label %load_driver.exit.thread38.i, label %land.lhs.true10.i.i

land.lhs.true10.i.i:
  %call11.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.7)
  store ptr %call11.i.i, ptr @driver.3, align 8
  %tobool12.not.i.i = icmp eq ptr %call11.i.i, null
  br i1 %tobool12.not.i.i, label %load_driver.exit.thread38.i, label %land.lhs.true13.i.i

land.lhs.true13.i.i:
  %call14.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.8)
  store ptr %call14.i.i, ptr @driver.4, align 8
  %tobool15.not.i.i = icmp eq ptr %call14.i.i, null
  br i1 %tobool15.not.i.i, label %load_driver.exit.thread38.i, label %land.lhs.true16.i.i

land.lhs.true16.i.i:
  %call17.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.9)
  store ptr %call17.i.i, ptr @driver.5, align 8
  %tobool18.not.i.i = icmp eq ptr %call17.i.i, null
  br i1 %tobool18.not.i.i, label %load_driver.exit.thread38.i, label %land.lhs.true19.i.i

land.lhs.true19.i.i:
  %call20.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.10)
  store ptr %call20.i.i, ptr @driver.6, align 8
  %tobool21.not.i.i = icmp eq ptr %call20.i.i, null
  br i1 %tobool21.not.i.i, label %load_driver.exit.thread38.i, label %land.lhs.true22.i.i

land.lhs.true22.i.i:
  %call23.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.11)
  store ptr %call23.i.i, ptr @driver.7, align 8
  %tobool24.not.i.i = icmp eq ptr %call23.i.i, null
  br i1 %tobool24.not.i.i, label %load_driver.exit.thread38.i, label %land.lhs.true25.i.i

land.lhs.true25.i.i:
  %call26.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.12)
  store ptr %call26.i.i, ptr @driver.8, align 8
  %tobool27.not.i.i = icmp eq ptr %call26.i.i, null
  br i1 %tobool27.not.i.i, label %load_driver.exit.thread38.i, label %load_driver.exit.i

load_driver.exit.thread38.i:
  store i8 0, ptr @load_driver.is_loaded, align 1
  br label %take.exit.thread

load_driver.exit.i:
  %call28.i.i = tail call ptr @dlsym(ptr noundef nonnull %call.i.i, ptr noundef nonnull @.str.13)
  store ptr %call28.i.i, ptr @driver.9, align 8
  %tobool29.i.i = icmp ne ptr %call28.i.i, null
  %5 = zext i1 %tobool29.i.i to i8
  store i8 %5, ptr @load_driver.is_loaded, align 1
  br i1 %tobool29.i.i, label %if.end.i, label %take.exit.thread

if.end.i:
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %context.i.i)
  store ptr null, ptr %context.i.i, align 8
  %6 = load ptr, ptr @driver.0, align 8
  %call.i27.i = call i32 %6(ptr noundef nonnull %context.i.i)
  %7 = load ptr, ptr %context.i.i, align 8
  %tobool.not.i28.i = icmp eq ptr %7, null
  br i1 %tobool.not.i28.i, label %land.lhs.true.i29.i, label %ensure_context.exit.i

land.lhs.true.i29.i:
  %8 = load ptr, ptr @driver.1, align 8
  %call1.i.i = call i32 %8(ptr noundef nonnull %context.i.i, i32 noundef %conv)
  %tobool2.not.i.i = icmp eq i32 %call1.i.i, 0
  br i1 %tobool2.not.i.i, label %if.then.i30.i, label %ensure_context.exit.i

if.then.i30.i:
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
  br i1 %or.cond.i, label %if.then3.i, label %if.end5.i

if.then3.i:
  %13 = load ptr, ptr @driver.8, align 8
  %call4.i = call i32 %13(ptr noundef nonnull %memory, i64 noundef %3, ptr noundef %call1.i)
  br label %take.exit

if.end5.i:
  %cmp6.i = icmp ult i64 %3, 8388609
  br i1 %cmp6.i, label %cond.true.i, label %if.then9.i

cond.true.i:
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %number.i.i)
  %14 = load ptr, ptr @driver.4, align 8
  %call.i31.i = call i32 %14(ptr noundef %call1.i, ptr noundef nonnull %number.i.i)
  %tobool.not.i32.i = icmp eq i32 %call.i31.i, 0
  br i1 %tobool.not.i32.i, label %for.body.i.i.preheader, label %cond.end.thread43.i

for.body.i.i.preheader:
  %.pre37.i.i = load i64, ptr %number.i.i, align 8
  br label %for.body.i.i

for.body.i.i:
  %slot.036.i.i = phi ptr [ %incdec.ptr.i.i, %for.inc.i.i ], [ @slots, %for.body.i.i.preheader ]
  %15 = load i64, ptr %slot.036.i.i, align 8
  %tobool1.not.i33.i = icmp eq i64 %15, 0
  br i1 %tobool1.not.i33.i, label %if.then2.i.i, label %if.end11.i.i

if.then2.i.i:
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %memory3.i.i)
  %call4.i.i = call fastcc i32 @from_pool(i32 noundef %conv, i64 noundef 8388608, ptr noundef %call1.i, ptr noundef nonnull %memory3.i.i)
  %tobool5.not.i.i = icmp eq i32 %call4.i.i, 0
  br i1 %tobool5.not.i.i, label %land.lhs.true16.i36.i.thread, label %cleanup21.critedge.i.i

land.lhs.true16.i36.i.thread:
  %16 = load i64, ptr %memory3.i.i, align 8
  %17 = load i64, ptr %number.i.i, align 8
  store i64 %16, ptr %slot.036.i.i, align 8
  %.compoundliteral.sroa.2.0..sroa_idx.i.i = getelementptr inbounds i8, ptr %slot.036.i.i, i64 8
  store i64 %17, ptr %.compoundliteral.sroa.2.0..sroa_idx.i.i, align 8
  %.compoundliteral.sroa.3.0..sroa_idx.i.i = getelementptr inbounds i8, ptr %slot.036.i.i, i64 16
  store i32 %conv, ptr %.compoundliteral.sroa.3.0..sroa_idx.i.i, align 8
  %.compoundliteral.sroa.4.0..sroa_idx.i.i = getelementptr inbounds i8, ptr %slot.036.i.i, i64 20
  store i8 0, ptr %.compoundliteral.sroa.4.0..sroa_idx.i.i, align 4
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %memory3.i.i)
  br label %take.exit.thread13

if.end11.i.i:
  %stream12.phi.trans.insert.i.i = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 0, i32 1
  %.pre.i.i = load i64, ptr %stream12.phi.trans.insert.i.i, align 8
  %cmp13.i.i = icmp eq i64 %.pre.i.i, %.pre37.i.i
  br i1 %cmp13.i.i, label %land.lhs.true.i34.i, label %for.inc.i.i

land.lhs.true.i34.i:
  %device14.i.phi.trans.insert.i = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 0, i32 2
  %.pre.i = load i32, ptr %device14.i.phi.trans.insert.i, align 8
  %cmp15.i.i = icmp eq i32 %.pre.i, %conv
  br i1 %cmp15.i.i, label %land.lhs.true16.i36.i, label %for.inc.i.i

land.lhs.true16.i36.i:
  %is_busy17.i.i.phi.trans.insert = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 0, i32 3
  %.pre = load i8, ptr %is_busy17.i.i.phi.trans.insert, align 4
  %tobool18.not.i35.i = icmp eq i8 %.pre, 0
  br i1 %tobool18.not.i35.i, label %take.exit.thread13, label %for.inc.i.i

for.inc.i.i:
  %incdec.ptr.i.i = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 1
  %cmp.not.i.i = icmp ult ptr %incdec.ptr.i.i, getelementptr inbounds ([16 x %struct.Slot], ptr @slots, i64 1, i64 0)
  br i1 %cmp.not.i.i, label %for.body.i.i, label %cond.end.thread43.i

cleanup21.critedge.i.i:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %memory3.i.i)
  br label %cond.end.thread43.i

cond.end.thread43.i:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %number.i.i)
  br label %if.then9.i

if.then9.i:
  %call10.i = call fastcc i32 @from_pool(i32 noundef %conv, i64 noundef %3, ptr noundef %call1.i, ptr noundef nonnull %memory)
  br label %take.exit

take.exit.thread13:
  %18 = phi i64 [ %16, %land.lhs.true16.i36.i.thread ], [ %15, %land.lhs.true16.i36.i ]
  %is_busy17.i.i = getelementptr inbounds %struct.Slot, ptr %slot.036.i.i, i64 0, i32 3
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %number.i.i)
  store i8 1, ptr %is_busy17.i.i, align 4
  store i64 %18, ptr %memory, align 8
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %capture.i)
  %call315 = call i32 @pthread_mutex_unlock(ptr noundef nonnull @lock)
  br label %if.end6

take.exit.thread:
  %call312 = tail call i32 @pthread_mutex_unlock(ptr noundef nonnull @lock)
  br label %if.then5

take.exit:
  %retval.1.i = phi i32 [ %call4.i, %if.then3.i ], [ %call10.i, %if.then9.i ]
  call void @llvm.lifetime.end.p0(i64 4, ptr nonnull %capture.i)
  %call3 = call i32 @pthread_mutex_unlock(ptr noundef nonnull @lock)
  switch i32 %retval.1.i, label %if.then5 [
    i32 2, label %if.then
    i32 0, label %take.exit.if.end6_crit_edge
  ]

take.exit.if.end6_crit_edge:
  %.pre18 = load i64, ptr %memory, align 8
  br label %if.end6

if.then:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr noundef nonnull @.str, ptr noundef nonnull @.str.1)
  br label %cleanup

if.then5:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr noundef nonnull @.str.2, ptr noundef nonnull @.str.3)
  br label %cleanup

if.end6:
  %19 = phi i64 [ %.pre18, %take.exit.if.end6_crit_edge ], [ %18, %take.exit.thread13 ]
  store i32 4, ptr %result, align 8
  %20 = inttoptr i64 %19 to ptr
  %21 = getelementptr inbounds %struct.TVMFFIAny, ptr %result, i64 0, i32 2
  store ptr %20, ptr %21, align 8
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
  %slot.015 = phi ptr [ @slots, %entry ], [ %incdec.ptr, %while.body ]
  %3 = load i64, ptr %slot.015, align 8
  %cmp2.not = icmp eq i64 %3, %2
  br i1 %cmp2.not, label %if.then, label %while.body

while.body:
  %incdec.ptr = getelementptr inbounds %struct.Slot, ptr %slot.015, i64 1
  %cmp = icmp ult ptr %incdec.ptr, getelementptr inbounds ([16 x %struct.Slot], ptr @slots, i64 1, i64 0)
  br i1 %cmp, label %land.rhs, label %if.else

if.then:
  %is_busy = getelementptr inbounds %struct.Slot, ptr %slot.015, i64 0, i32 3
  store i8 0, ptr %is_busy, align 4
  br label %if.end

if.else:
  %4 = load ptr, ptr @driver.9, align 8
  %5 = getelementptr inbounds %struct.TVMFFIAny, ptr %arguments, i64 0, i32 2
  %6 = load i64, ptr %5, align 8
  %conv = trunc i64 %6 to i32
  %call5 = tail call ptr @TVMFFIEnvGetStream(i32 noundef 2, i32 noundef %conv)
  %call6 = tail call i32 %4(i64 noundef %2, ptr noundef %call5)
  br label %if.end

if.end:
  %call7 = tail call i32 @pthread_mutex_unlock(ptr noundef nonnull @lock)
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

declare void @llvm.memset.p0.i64(ptr nocapture writeonly, i8, i64, i1 immarg)

